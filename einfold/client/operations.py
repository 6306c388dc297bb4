"""Everything that a client or a job can do. `clients.py` turns each into two methods."""

from dataclasses import dataclass
from time import monotonic
from typing import Any
from urllib.parse import quote, urlencode
from uuid import uuid4

import numpy as np

from einfold.client.bars import format_clock
from einfold.client.calls import (
    ResultFormat,
    contraction_request,
    on_host,
    plan_request,
    read_tensors,
)
from einfold.client.exchange import Operation, Pause, Request, Session, send
from einfold.client.handles import Handle, Progress, reference_to
from einfold.client.programs import program_request
from einfold.errors import ArgumentError, DeadlineError, NotFoundError
from einfold.options import shown
from einfold.planner.plan import Plan, plan_from_dict
from einfold.schemas.binary import BINARY, Encoded, sole_header
from einfold.schemas.forms import form_of
from einfold.schemas.names import checked_name
from einfold.schemas.results import decode_results

# A job is polled at a tenth of the time that it has been waited for, within these bounds.
_SHORTEST_POLL_SECONDS = 0.01
_LONGEST_POLL_SECONDS = 1
_JOBS_PER_PAGE = 1000  # The most that the server gives.


@dataclass(frozen=True)
class JobAddress:
    """A job, the session that reaches it, and the format that its result is given."""

    session: Session
    result_format: ResultFormat
    info: dict[str, Any]
    """What the server said of the job when it was found."""

    @property
    def id(self) -> str:
        return str(self.info["id"])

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


def scaled_einsum(
    session: Session, /, equation: Any, *operands: Any, progress: bool | None = None, **options: Any
) -> Operation[Any]:
    """What `einfold.scaled_einsum` returns, computed on the server: a mantissa and an exponent."""
    body, result_format = contraction_request(equation, operands, options, scaled=True)
    reply = yield from send(session, Request("POST", "/v1/einsum", body, BINARY), progress)
    return _results(reply.body, result_format)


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
    reference_to(name)  # None would store nothing.
    body, _ = contraction_request(equation, operands, options, name)
    request = Request("POST", "/v1/einsum", body, is_repeatable=False)
    return Handle._read((yield from send(session, request, progress)).json())


def run(
    session: Session,
    /,
    fn: Any,
    *operands: Any,
    into: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Operation[Any]:
    """What a `Program` or a traceable function returns, computed on the server in one request.
    An operand may be a handle, and the function may use others. `into` is a name, or names nested
    as the results are: those results stay on the server, and handles take their places. The options
    go to each einsum that does not set them."""
    body, result_format = program_request(fn, operands, options, into)
    request = Request("POST", "/v1/programs", body, BINARY, is_repeatable=into is None)
    reply = yield from send(session, request, progress)
    return _results(reply.body, result_format)


def plan(
    session: Session, /, equation: Any, *shapes: Any, dtypes: Any = None, **options: Any
) -> Operation[Plan]:
    """The server's plan for C-ordered operands. A shape may also be an array or a handle."""
    request = Request("POST", "/v1/plan", plan_request(equation, shapes, dtypes, options))
    return plan_from_dict((yield from send(session, request)).json())


def put(
    session: Session,
    name: str | Handle,
    array: Any,
    shared: bool = False,
    *,
    progress: bool | None = None,
) -> Operation[Handle]:
    """Store or replace a tensor. It is on the server's disk when this returns. Every owner can read
    one that is `shared`."""
    if not isinstance(shared, bool):
        raise ArgumentError(f"shared must be True or False, not {shown(shared)}")
    path, array = _tensor_path(name, shared=shared), on_host(*read_tensors([array]))
    body = Encoded(sole_header("tensor", form_of(array)), [array])
    return Handle._read((yield from send(session, Request("PUT", path, body), progress)).json())


def get(session: Session, name: str | Handle, *, progress: bool | None = None) -> Operation[Any]:
    """A stored tensor, as a NumPy array, or as SciPy's if it is sparse."""
    request = Request("GET", _tensor_path(name), accept=BINARY)
    array = (yield from send(session, request, progress)).array()
    return array if isinstance(array, np.ndarray) else ResultFormat()(array)


def delete(session: Session, name: str | Handle) -> Operation[None]:
    """Remove a stored tensor. Work that already uses it goes on."""
    yield from send(session, Request("DELETE", _tensor_path(name), is_repeatable=False))


def tensor(session: Session, name: str, owner: str | None = None) -> Operation[Handle]:
    """The handle of one of your stored tensors, or of one that `owner` has shared."""
    name, own = reference_to(name)
    path = f"/v1/tensors{_query(name=name, owner=own if owner is None else owner)}"
    return Handle._read((yield from send(session, Request("GET", path))).json()["tensors"][0])


def tensors(session: Session, shared: bool = False) -> Operation[list[Handle]]:
    """Your stored tensors, or those that all owners have `shared`, in order of owner and name."""
    reply = yield from send(session, Request("GET", f"/v1/tensors{_query(shared=shared)}"))
    return list(map(Handle._read, reply.json()["tensors"]))


def capabilities(session: Session) -> Operation[dict[str, Any]]:
    """The server's devices, dtypes, options and limits."""
    return dict((yield from send(session, Request("GET", "/v1/capabilities"))).json())


def submit(
    session: Session,
    /,
    equation: Any,
    *operands: Any,
    name: str | None = None,
    into: Any = None,
    scaled: bool = False,
    progress: bool | None = None,
    **options: Any,
) -> Operation[JobAddress]:
    """Start a job, which goes on without this client and survives restarts. It takes the arguments
    of `einsum` or of `run`, or if `scaled` of `scaled_einsum`. `name` is for people to know it by,
    and `into` is as in `run`."""
    make_request = program_request if callable(equation) else contraction_request
    extra: dict[str, Any] = {} if name is None else {"name": checked_name(name, "a job")}
    if scaled:
        if callable(equation):
            raise ArgumentError("scaled=True is for an equation, and a program cannot be scaled")
        extra["scaled"] = True
    body, result_format = make_request(equation, operands, options, into, **extra)
    reply = yield from send(session, Request("POST", "/v1/jobs", body, key=uuid4().hex), progress)
    return JobAddress(session, result_format, reply.json())


def job(session: Session, id: str) -> Operation[JobAddress]:
    """A job that was submitted earlier, perhaps by another process."""
    if not (isinstance(id, str) and id.isascii() and id.isalnum()):
        raise NotFoundError(f"there is no job {id!r}")
    reply = yield from send(session, Request("GET", f"/v1/jobs/{id}"))
    return _found(session, reply.json())


def jobs(session: Session, state: str | None = None) -> Operation[list[JobAddress]]:
    """Your jobs that have not expired, or those in one state, newest first."""
    found, before = [], None
    while True:
        path = f"/v1/jobs{_query(state=state, limit=_JOBS_PER_PAGE, before=before)}"
        page = (yield from send(session, Request("GET", path))).json()
        found += [_found(session, info) for info in page["jobs"]]
        if (before := page["next"]) is None:
            return found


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
            left = now.remaining_seconds
            detail = now.state + slices + (f", {format_clock(left)} left" if left else "")
            bar.show(f"job {address.id[:8]}", now.fraction, 1, detail)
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


def _found(session: Session, info: dict[str, Any]) -> JobAddress:
    return JobAddress(session, ResultFormat(info["order"]), info)


def _tensor_path(tensor: str | Handle, shared: bool = False) -> str:
    name, owner = reference_to(tensor)
    return f"/v1/tensors/{quote(name, safe='')}{_query(owner=owner, shared=shared)}"


def _query(**values: Any) -> str:
    """The values that are not None or False, as the end of a path."""
    given = {key: x for key, x in values.items() if x is not None and x is not False}
    return f"?{urlencode(given, errors='replace')}" if given else ""
