"""Everything that a client or a job can do. `clients.py` turns each into two methods."""

from dataclasses import dataclass
from time import monotonic
from typing import Any
from urllib.parse import quote

from einfold.adapters.arrays import as_arrays
from einfold.client.calls import ResultFormat, contraction_request, plan_request
from einfold.client.exchange import Operation, Pause, Request, Session, send
from einfold.client.handles import Handle, Progress
from einfold.client.programs import program_request
from einfold.errors import DeadlineError, NotFoundError
from einfold.executor.devices import move
from einfold.planner.plan import Plan, plan_from_dict
from einfold.schemas.binary import BINARY, Encoded, sole_header
from einfold.schemas.forms import form_of
from einfold.schemas.names import checked_name
from einfold.schemas.programs import decode_results

# A job is polled at a tenth of the time that it has been waited for, within these bounds.
_SHORTEST_POLL_SECONDS = 0.01
_LONGEST_POLL_SECONDS = 1


@dataclass(frozen=True)
class JobAddress:
    """A job's id, the session that reaches it, and the format that its result is given."""

    session: Session
    id: str
    result_format: ResultFormat

    @property
    def pools(self) -> Any:
        return self.session.pools

    @property
    def path(self) -> str:
        return f"/v1/jobs/{self.id}"


def einsum(
    session: Session, /, equation: Any, *operands: Any, progress: bool | None = None, **options: Any
) -> Operation[Any]:
    """What `einfold.einsum` returns, computed on the server. An operand may be a handle."""
    body, result_format = contraction_request(equation, operands, options)
    reply = yield from send(session, Request("POST", "/v1/einsum", body, BINARY), progress)
    return result_format(reply.array())


def einsum_into(
    session: Session,
    /,
    name: str,
    equation: Any,
    *operands: Any,
    progress: bool | None = None,
    **options: Any,
) -> Operation[Handle]:
    """Contract, and keep the result on the server under `name`, which may be an operand's."""
    body, _ = contraction_request(equation, operands, options, into=_name_of(name))
    request = Request("POST", "/v1/einsum", body, is_repeatable=False)
    return Handle._read((yield from send(session, request, progress)).json())


def run(
    session: Session, /, fn: Any, *operands: Any, progress: bool | None = None, **options: Any
) -> Operation[Any]:
    """What a `Program` or a traceable function returns, computed on the server in one request.
    An operand may be a handle. The options go to each einsum that does not set them."""
    body, result_format = program_request(fn, operands, options)
    reply = yield from send(session, Request("POST", "/v1/programs", body, BINARY), progress)
    return _results(reply.body, result_format)


def plan(
    session: Session, /, equation: Any, *shapes: Any, dtypes: Any = None, **options: Any
) -> Operation[Plan]:
    """The server's plan for C-ordered operands. A shape may also be an array or a handle."""
    request = Request("POST", "/v1/plan", plan_request(equation, shapes, dtypes, options))
    return plan_from_dict((yield from send(session, request)).json())


def put(
    session: Session, name: str, array: Any, *, progress: bool | None = None
) -> Operation[Handle]:
    """Store or replace a tensor. It is on the server's disk when this returns."""
    path, array = _tensor_path(name), move(as_arrays([array])[0], None)
    body = Encoded(sole_header("tensor", form_of(array)), [array])
    return Handle._read((yield from send(session, Request("PUT", path, body), progress)).json())


def get(session: Session, name: str | Handle, *, progress: bool | None = None) -> Operation[Any]:
    """A stored tensor, as a NumPy array."""
    request = Request("GET", _tensor_path(name), accept=BINARY)
    return (yield from send(session, request, progress)).array()


def delete(session: Session, name: str | Handle) -> Operation[None]:
    """Remove a stored tensor. Work that already uses it goes on."""
    yield from send(session, Request("DELETE", _tensor_path(name), is_repeatable=False))


def tensors(session: Session) -> Operation[list[Handle]]:
    """Your stored tensors, in the order of their names."""
    reply = yield from send(session, Request("GET", "/v1/tensors"))
    return list(map(Handle._read, reply.json()["tensors"]))


def capabilities(session: Session) -> Operation[dict[str, Any]]:
    """The server's devices, dtypes, options and limits."""
    return dict((yield from send(session, Request("GET", "/v1/capabilities"))).json())


def submit(
    session: Session, /, equation: Any, *operands: Any, progress: bool | None = None, **options: Any
) -> Operation[JobAddress]:
    """Start a job, which goes on without this client and survives restarts. It takes the arguments
    of `einsum` or of `run`."""
    make_request = program_request if callable(equation) else contraction_request
    body, result_format = make_request(equation, operands, options)
    reply = yield from send(
        session, Request("POST", "/v1/jobs", body, is_repeatable=False), progress
    )
    return JobAddress(session, reply.json()["id"], result_format)


def job(session: Session, id: str) -> Operation[JobAddress]:
    """A job that was submitted earlier, perhaps by another process."""
    if not (isinstance(id, str) and id.isascii() and id.isalnum()):
        raise NotFoundError(f"there is no job {id!r}")
    reply = yield from send(session, Request("GET", f"/v1/jobs/{id}"))
    return JobAddress(session, id, ResultFormat(reply.json()["order"]))


def job_progress(address: JobAddress) -> Operation[Progress]:
    """The job's state, and the fraction of it that is done."""
    return Progress._read((yield from send(address.session, Request("GET", address.path))).json())


def job_cancel(address: JobAddress) -> Operation[Progress]:
    """Stop the job, or discard its result if it is done."""
    return Progress._read(
        (yield from send(address.session, Request("DELETE", address.path))).json()
    )


def job_result(
    address: JobAddress, timeout: float | None = None, *, progress: bool | None = None
) -> Operation[Any]:
    """Wait for the job, and return or raise what the call would. A timeout leaves it running."""
    start = monotonic()
    with address.session.progress_bar(progress) as bar:
        while True:
            now = yield from job_progress(address)
            slices = f", {now.slices_done:,}/{now.slice_count:,} slices" * (now.slice_count > 1)
            bar.show(f"job {address.id[:8]}", now.fraction, 1, now.state + slices)
            if now.state not in ("queued", "running"):
                break
            waited = monotonic() - start
            if timeout is not None and waited >= timeout:
                raise DeadlineError(f"job {address.id} is still {now.state} after {waited:.3g} s")
            pause = min(max(waited / 10, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
            yield Pause(pause if timeout is None else min(pause + waited, timeout) - waited)
    request = Request("GET", f"{address.path}/result", accept=BINARY)
    return _results(
        (yield from send(address.session, request, progress)).body, address.result_format
    )


def _results(file: memoryview, result_format: ResultFormat) -> Any:
    arrays, nest = decode_results(file)
    return nest.filled(result_format(array) for array in arrays)


def _name_of(name: str | Handle) -> str:
    return checked_name(name.name if isinstance(name, Handle) else name)


def _tensor_path(name: str | Handle) -> str:
    return f"/v1/tensors/{quote(_name_of(name), safe='')}"
