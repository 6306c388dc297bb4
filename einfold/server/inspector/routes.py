"""The page's files, which are public, and the three requests that it makes, which need a token
like any other. Those are the page's own, and no part of the API."""

from functools import partial
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from einfold.errors import NotFoundError
from einfold.schemas.text import JSON
from einfold.server.body import RequestBody
from einfold.server.inspector.answers import describe_mistake, describe_plan, describe_reading
from einfold.server.inspector.fields import Mistake, decode_fields, read_fields
from einfold.server.inspector.timing import MOST_RUNS, time_plan
from einfold.server.replies import json_reply
from einfold.server.service import Service
from einfold.server.spec import for_request

_FILES = {path.name: path for path in Path(__file__).parent.with_name("static").iterdir()}
# The page may load only its own files and talk only to this server, whatever text it is given.
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def home() -> Response:
    return RedirectResponse("inspect")


@router.api_route("/inspect/", methods=["GET", "HEAD"])
async def folder() -> Response:
    """Addresses are relative, so that the page works under a proxy's prefix."""
    return RedirectResponse("../inspect")


@router.api_route("/inspect", methods=["GET", "HEAD"])
async def page() -> Response:
    return await file("inspector.html")


@router.api_route("/inspect/{name}", methods=["GET", "HEAD"])
async def file(name: str) -> Response:
    if name not in _FILES:
        raise NotFoundError("the inspector has no such file")
    return FileResponse(_FILES[name], headers=_PAGE_HEADERS)


@router.post("/inspect/api/read")
async def read(request: Request) -> Response:
    """How the fields are read. A mistake in them is part of the answer."""
    service, body = _service_and_body(request)
    scheduler = service.scheduler
    with scheduler.reservation(scheduler.memory, body.owner) as memory:
        reading = await scheduler.decode(body, memory, read_fields)
        if isinstance(reading.outcome, Mistake):
            return json_reply(describe_mistake(reading, reading.outcome))
        describe = partial(describe_reading, reading)
        return json_reply(await scheduler.search(describe, reading.outcome, body))


@router.post("/inspect/api/plan")
async def plan(request: Request) -> Response:
    service, body = _service_and_body(request)
    scheduler = service.scheduler
    with scheduler.reservation(scheduler.memory, body.owner) as memory:
        spec = await scheduler.decode(body, memory, decode_fields)
        return Response(await scheduler.search(describe_plan, spec, body), media_type=JSON)


@router.post("/inspect/api/time")
async def time(request: Request) -> Response:
    """Run the plan on random operands, if it is within a request's limits as it stands."""
    service, body = _service_and_body(request)
    scheduler, settings = service.scheduler, service.settings
    with scheduler.reservation(scheduler.memory, body.owner) as memory:
        spec = await scheduler.decode(body, memory, decode_fields)
        cost = await scheduler.cost(spec, body)
        settings.require("max_multiply_adds", cost.multiply_adds, "the plan has {} multiply-adds")
        operand_bytes = sum(form.nbytes for form in spec.forms)
        needed = scheduler.memory_needed(operand_bytes, cost.peak_bytes, *cost.outputs)
        spec, headroom = for_request(spec, cost, scheduler.memory.capacity - needed)
        await body.reserve(memory, needed + headroom)
        runs = min(int(settings.max_multiply_adds // max(cost.multiply_adds, 1)), MOST_RUNS)
        arguments = time_plan, spec, cost.order, max(runs, 1)
        return json_reply(await scheduler.run(False, body, *arguments))


def _service_and_body(request: Request) -> tuple[Service, RequestBody]:
    service = request.app.state.service
    return service, RequestBody(request, service.settings, takes_binary=False)
