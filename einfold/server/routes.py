"""The routes under /v1. Their docstrings appear on the OpenAPI page."""

from fastapi import APIRouter, Request, Response

from einfold import __version__
from einfold.errors import JobError
from einfold.options import CHOICES
from einfold.program.primitive import manifest
from einfold.schemas import models
from einfold.schemas.binary import BINARY
from einfold.schemas.forms import SAFETENSORS_CODES
from einfold.schemas.names import checked_name
from einfold.schemas.text import JSON
from einfold.server import replies
from einfold.server.body import RequestBody
from einfold.server.files import File
from einfold.server.openapi import content, refusals, takes
from einfold.server.replies import json_reply, wants_binary
from einfold.server.service import RequestContext, Service
from einfold.server.settings import ServerLimits
from einfold.server.tensors import ResidentTensor

router = APIRouter(prefix="/v1", responses=refusals())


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
    result = await service.contract(context, body, request.is_disconnected)
    if isinstance(result, ResidentTensor):
        return json_reply(result.info(), 201)
    if wants_binary(request, body.is_binary):
        return replies.binary_array_reply(result)
    return replies.json_array_reply(result, "result")


@router.post(
    "/programs",
    tags=["contractions"],
    openapi_extra=takes(models.ProgramRequest),
    responses={200: content(models.ProgramReply, True)},
)
async def run_program(request: Request) -> Response:
    """Run a program. The reply has the request's format, unless `Accept` names the other."""
    service, context = _service_and_context(request)
    body = RequestBody(request, service.settings)
    outputs, results = await service.run_program(context, body, request.is_disconnected)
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
async def list_tensors(request: Request) -> Response:
    """Your tensors, by name."""
    service, context = _service_and_context(request)
    owned = service.tensors.of(context.owner)
    return json_reply({"tensors": [owned[name].info() for name in sorted(owned)]})


@router.put(
    "/tensors/{name:path}",
    tags=["tensors"],
    openapi_extra=takes(models.Dense),
    responses={200: content(models.TensorInfo)},
)
async def put_tensor(name: str, request: Request) -> Response:
    """Store or replace a tensor. It is on disk when the reply comes."""
    service, context = _service_and_context(request)
    tensor = await service.put(context, RequestBody(request, service.settings), checked_name(name))
    return json_reply(tensor.info())


@router.get("/tensors/{name:path}", tags=["tensors"], responses={200: content(models.Dense, True)})
async def get_tensor(name: str, request: Request) -> Response:
    """A safetensors file with the key `tensor`, or JSON if `Accept` asks for it."""
    service, context = _service_and_context(request)
    file = service.tensors.get(context.owner, checked_name(name)).file
    return await _download(request, file, None, True)


@router.delete("/tensors/{name:path}", tags=["tensors"], status_code=204)
async def delete_tensor(name: str, request: Request) -> Response:
    """Remove a tensor. Work that already uses it goes on with it."""
    service, context = _service_and_context(request)
    context.may_have_committed = True
    await service.tensors.delete(context.owner, checked_name(name))
    return Response(status_code=204)


@router.post(
    "/jobs",
    tags=["jobs"],
    status_code=202,
    openapi_extra=takes(models.JobRequest, other=models.ProgramRequest),
    responses={202: content(models.JobInfo)},
)
async def submit_job(request: Request) -> Response:
    """Accept a contraction or a program to run later. All of it is on disk when the reply
    comes."""
    service, context = _service_and_context(request)
    job = await service.submit(context, RequestBody(request, service.settings))
    return json_reply(service.jobs.info(job), 202, {"location": f"/v1/jobs/{job.id}"})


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
    return await _download(
        request, job.result, "outputs" if job.status.is_program else "result", job.status.is_binary
    )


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
            "storage_bytes": service.files.bytes_of[context.owner],
        }
    )


async def _download(request: Request, file: File, key: str | None, is_binary: bool) -> Response:
    service, context = _service_and_context(request)
    context.held.enter_context(file.hold())
    if wants_binary(request, is_binary):
        return await replies.file_reply(file)
    arrays = await service.load(context, file)
    if key == "outputs":
        return replies.outputs_reply(arrays, None)
    return replies.json_array_reply(arrays[0], key)
