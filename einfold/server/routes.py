"""The routes under /v1. Their docstrings appear on the OpenAPI page."""

from math import inf
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response

from einfold import __version__
from einfold.errors import JobError
from einfold.options import CHOICES
from einfold.program.primitive import manifest
from einfold.schemas import models
from einfold.schemas.binary import BINARY
from einfold.schemas.forms import SAFETENSORS_CODES
from einfold.schemas.names import KEY_HEADER, Reference, checked_name
from einfold.schemas.text import JSON
from einfold.server import replies
from einfold.server.admission import RequestContext
from einfold.server.body import RequestBody
from einfold.server.openapi import content, refusals, takes
from einfold.server.replies import json_reply, wants_binary
from einfold.server.service import Service
from einfold.server.settings import ServerLimits

router = APIRouter(prefix="/v1", responses=refusals())
_Owner = Annotated[str | None, Query(description="Whose it is, if another owner has shared it.")]


def _service_and_context(request: Request) -> tuple[Service, RequestContext]:
    # Not a FastAPI dependency: resolving those is a tenth of a small call's time.
    return request.app.state.service, request.scope["context"]


@router.post(
    "/einsum",
    tags=["contractions"],
    openapi_extra=takes(models.EinsumRequest),
    responses={200: content(models.EinsumReply, True), 201: content(models.TensorInfo)},
)
async def einsum(request: Request) -> Response:
    """Contract the operands. The reply has the request's format, unless `Accept` names the other.
    With `into`, the result stays on the server."""
    service, context = _service_and_context(request)
    body = RequestBody(request, service.settings)
    result = await service.contract(context, body)
    if isinstance(result, dict):
        return json_reply(result, 201)
    return replies.einsum_reply(result, wants_binary(request, body.is_binary))


@router.post(
    "/programs",
    tags=["contractions"],
    openapi_extra=takes(models.ProgramRequest),
    responses={200: content(models.ProgramReply, True)},
)
async def run_program(request: Request) -> Response:
    """Run a program. The reply has the request's format, unless `Accept` names the other. The
    outputs that `into` names stay on the server, and the reply describes them."""
    service, context = _service_and_context(request)
    body = RequestBody(request, service.settings)
    outputs, results = await service.run_program(context, body)
    return replies.outputs_reply(
        outputs, results if wants_binary(request, body.is_binary) else None
    )


@router.post("/plan", tags=["contractions"], openapi_extra=takes(models.PlanRequest, False))
async def plan(request: Request) -> Response:
    """The plan, with its `path`, `steps`, `multiply_adds` and `peak_bytes`. Nothing is run."""
    service, _ = _service_and_context(request)
    body = RequestBody(request, service.settings, takes_binary=False)
    return Response(await service.plan(body), media_type=JSON)


@router.get("/tensors", tags=["tensors"], responses={200: content(models.TensorList)})
async def list_tensors(
    request: Request, name: str | None = None, owner: _Owner = None, shared: bool = False
) -> Response:
    """Your tensors, by name, or those that all owners have `shared`. With `name` the list holds
    that one tensor, and the reply is 404 if there is none."""
    service, context = _service_and_context(request)
    if name is not None:
        tensors = [service.tensors.get(context.owner, Reference(checked_name(name), owner))]
    elif shared or owner not in (None, context.owner):
        tensors = [x for x in service.tensors.shared() if owner in (None, x.file.owner)]
    else:
        tensors = [*service.tensors.of(context.owner).values()]
    tensors.sort(key=lambda tensor: (tensor.file.owner, tensor.name))
    return json_reply({"tensors": [tensor.info() for tensor in tensors]})


@router.put(
    "/tensors/{name:path}",
    tags=["tensors"],
    openapi_extra=takes(models.Dense, other=models.Sparse),
    responses={200: content(models.TensorInfo)},
)
async def put_tensor(
    name: str, request: Request, owner: _Owner = None, shared: bool = False
) -> Response:
    """Store or replace a tensor. It is on disk when the reply comes. Every owner can read one that
    is `shared`."""
    service, context = _service_and_context(request)
    name = service.tensors.own_name(context.owner, Reference(checked_name(name), owner))
    tensor = await service.put(context, RequestBody(request, service.settings), name, shared)
    return json_reply(tensor.info())


@router.get(
    "/tensors/{name:path}",
    tags=["tensors"],
    responses={200: content(models.Dense, True, models.Sparse)},
)
async def get_tensor(name: str, request: Request, owner: _Owner = None) -> Response:
    """A safetensors file with the key `tensor`, or JSON if `Accept` asks for it."""
    service, context = _service_and_context(request)
    file = service.tensors.get(context.owner, Reference(checked_name(name), owner)).file
    context.held.enter_context(file.hold())
    if wants_binary(request, True):
        return await replies.file_reply(file)
    return replies.json_array_reply((await service.load(context, file))[0])


@router.delete("/tensors/{name:path}", tags=["tensors"], status_code=204)
async def delete_tensor(name: str, request: Request, owner: _Owner = None) -> Response:
    """Remove a tensor. Work that already uses it goes on with it."""
    service, context = _service_and_context(request)
    context.may_have_committed = True
    await service.tensors.delete(context.owner, Reference(checked_name(name), owner))
    return Response(status_code=204)


@router.post(
    "/jobs",
    tags=["jobs"],
    status_code=202,
    openapi_extra=takes(models.JobRequest, other=models.ProgramJobRequest),
    responses={202: content(models.JobInfo)},
)
async def submit_job(
    request: Request, key: Annotated[str | None, Header(alias=KEY_HEADER)] = None
) -> Response:
    """Accept a contraction or a program to run later. All of it is on disk when the reply
    comes. The same request with the same `Idempotency-Key` gives the same job."""
    service, context = _service_and_context(request)
    job = await service.submissions.submit(context, RequestBody(request, service.settings), key)
    return json_reply(service.jobs.info(job), 202, {"location": f"/v1/jobs/{job.id}"})


@router.get("/jobs", tags=["jobs"], responses={200: content(models.JobList)})
async def list_jobs(
    request: Request,
    state: models.JobState | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[float | None, Query(description="The last page's `next`.")] = None,
) -> Response:
    """Your jobs, newest first, a page at a time."""
    service, context = _service_and_context(request)
    jobs = service.jobs.listed(context.owner, state, inf if before is None else before)
    end = jobs[limit - 1].status.submitted_at if len(jobs) > limit else None
    return json_reply({"jobs": list(map(service.jobs.info, jobs[:limit])), "next": end})


@router.get("/jobs/{id}", tags=["jobs"], responses={200: content(models.JobInfo)})
async def get_job(id: str, request: Request) -> Response:
    """The job's state and progress."""
    service, context = _service_and_context(request)
    return json_reply(service.jobs.info(service.jobs.get(context.owner, id)))


@router.delete("/jobs/{id}", tags=["jobs"], responses={200: content(models.JobInfo)})
async def cancel_job(id: str, request: Request) -> Response:
    """Stop the job, or discard its result if it is done."""
    service, context = _service_and_context(request)
    job = service.jobs.get(context.owner, id)
    context.may_have_committed = True
    await service.jobs.cancel(job)
    return json_reply(service.jobs.info(job))


@router.get(
    "/jobs/{id}/result",
    tags=["jobs"],
    responses={200: content(models.EinsumReply, True, models.ProgramReply)},
)
async def get_job_result(id: str, request: Request) -> Response:
    """What `/v1/einsum` or `/v1/programs` would have replied, or 409 if the job is unfinished or
    cancelled."""
    service, context = _service_and_context(request)
    job = service.jobs.get(context.owner, id)
    if job.status.error:
        return replies.problem_reply(job.status.error)
    if job.status.state != "done" or job.result is None:
        raise JobError(f"job {job.id} is {job.status.state}, and has no result")
    status, file = job.status, context.held.enter_context(job.result.hold())
    if wants_binary(request, status.is_binary):
        return await replies.file_reply(file)
    outputs: list[Any] = await service.load(context, file)
    for position, stored in status.into.items():
        outputs.insert(int(position), stored)
    if status.is_program:
        return replies.outputs_reply(outputs, None)
    return json_reply(*outputs) if status.into else replies.einsum_reply(outputs, False)


@router.get("/capabilities", tags=["operations"])
async def capabilities(request: Request) -> Response:
    """The server's devices, dtypes, options, rules and limits, and your use of its storage."""
    service, context = _service_and_context(request)
    settings = service.settings
    backends = [name for name in CHOICES["backend"] if name != "cuda" or service.device is not None]
    return json_reply(
        {
            "version": __version__,
            "backend": settings.backend,
            "devices": ["cpu"] + [f"cuda:{service.device}"] * (service.device is not None),
            "has_cluster": settings.cluster is not None,
            "dtypes": list(SAFETENSORS_CODES),
            "formats": [JSON, BINARY],
            "options": {**CHOICES, "backend": backends},
            "primitives": manifest(),
            "limits": {name: getattr(settings, name) for name in ServerLimits.model_fields},
            "owner": context.owner,
            "storage_bytes": service.files.quotas.bytes_of[context.owner],
        }
    )
