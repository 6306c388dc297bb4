"""From a request's body to work that may run, in the order: decode, plan, reserve, read.

A binary body's data is read last, so a request is refused on its header alone.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from einfold.errors import OutOfMemoryError, OverloadError
from einfold.executor.backend import Array
from einfold.schemas.footprint import footprint
from einfold.schemas.forms import TensorForm
from einfold.schemas.names import Reference
from einfold.server import decode
from einfold.server.body import RequestBody
from einfold.server.budget import Reservation
from einfold.server.programs import ProgramSpec
from einfold.server.scheduler import Scheduler
from einfold.server.settings import Settings
from einfold.server.spec import for_request
from einfold.server.tensor_cache import TensorCache
from einfold.server.tensors import ResidentTensor, ResidentTensors

_WORK_FOR_SHARING = 1.5  # How many times the work slices may do, to leave memory to others.


@dataclass
class RequestContext:
    """What belongs to one request."""

    owner: str
    held: ExitStack
    """The reservations and files that are let go once the reply is sent."""
    may_have_committed: bool = False
    """Whether a lasting write has begun, which goes through even if the request is cancelled."""


class Planned(NamedTuple):
    """A request that is decoded and planned, and whose data is still to be read."""

    call: decode.DecodedRequest
    spec: Any
    cost: Any
    """A `ContractionSpec` and its `ContractionCost`, or a `ProgramSpec` and its `ProgramCost`."""
    resident: dict[Reference, ResidentTensor]
    memory: Reservation


class Admission:
    """The steps that requests and jobs share, before their work runs."""

    def __init__(
        self, settings: Settings, scheduler: Scheduler, tensors: ResidentTensors, cache: TensorCache
    ) -> None:
        self._settings, self._scheduler = settings, scheduler
        self._tensors, self._cache = tensors, cache

    def memory(self, context: RequestContext) -> Reservation:
        """An empty reservation that lasts as long as the request."""
        scheduler = self._scheduler
        return context.held.enter_context(scheduler.reservation(scheduler.memory, context.owner))

    async def plan(
        self, context: RequestContext, body: RequestBody, model: type[BaseModel]
    ) -> Planned:
        """Decode and plan. The resident operands are held at the values that they have now."""
        memory = self.memory(context)
        call = await self._scheduler.decode(body, memory, decode.decode_call, body.is_binary, model)
        await self.check_decoded(body, call.tensors, memory, call.spec)
        resident = {
            n: self._tensors.get(context.owner, n) for n in call.operands if not isinstance(n, int)
        }
        for tensor in resident.values():
            context.held.enter_context(tensor.file.hold())
        forms = call.tensors.forms
        spec = call.spec._replace(
            forms=tuple(forms[n] if isinstance(n, int) else resident[n].form for n in call.operands)
        )
        spec = spec if isinstance(spec, ProgramSpec) else spec.promoted()
        return Planned(call, spec, await self._scheduler.cost(spec, body), resident, memory)

    async def check_decoded(
        self, body: RequestBody, tensors: decode.BodyTensors, memory: Reservation, spec: Any = None
    ) -> None:
        body.expect(tensors.streamed)
        nbytes = sum(array.nbytes for array in tensors.inline)
        self._settings.require("max_memory_bytes", nbytes, "the tensors in the JSON take {}")
        await keep_only(memory, nbytes, spec)

    def require_work(self, cost: Any, limit: str, circumstance: str = "") -> None:
        advice = "; submit it as a job" * (limit == "max_multiply_adds")
        subject = circumstance + "the plan has {} multiply-adds"
        self._settings.require(limit, cost.multiply_adds, subject, advice)

    async def fit(
        self, planned: Planned, operand_bytes: int, body: RequestBody, limit: str
    ) -> Planned:
        """Slice the steps if they do not fit beside the operands and the results, and hold the work
        to the setting `limit`.

        Slices get half of the memory that is left, so that other work can go on beside them, unless
        all of it saves much work. If nothing fits, the plan stays as it is.
        """
        spec, cost = planned.spec, planned.cost
        self.require_work(cost, limit)
        room = self._scheduler.memory.capacity - operand_bytes - bytes_in(cost.outputs)
        if not cost.peak_bytes > room > 1:
            return planned
        fitting = []
        for limited in (spec.limited_to(room // 2), spec.limited_to(room)):
            with suppress(OutOfMemoryError):
                if (sliced := await self._scheduler.cost(limited, body)).peak_bytes <= room:
                    fitting.append(planned._replace(spec=limited, cost=sliced))
                    if sliced.multiply_adds <= _WORK_FOR_SHARING * cost.multiply_adds:
                        break
        planned = min(fitting, key=lambda each: each.cost.multiply_adds, default=planned)
        self.require_work(planned.cost, limit, "sliced to fit the server's memory, ")
        return planned

    async def admit(
        self, context: RequestContext, body: RequestBody, model: type[BaseModel]
    ) -> tuple[Planned, int]:
        """A request as it can run, and the memory that it needs apart from resident operands. Only
        what an idle server could not do is refused."""
        planned = await self.plan(context, body, model)
        overflow = self._cache.overflow(planned.resident.values())
        operand_bytes = bytes_in(planned.call.tensors.forms) + overflow
        _, spec, cost, _, _ = planned = await self.fit(
            planned, operand_bytes, body, "max_multiply_adds"
        )
        needed = self._scheduler.memory_needed(operand_bytes, cost.peak_bytes, *cost.outputs)
        if not isinstance(spec, ProgramSpec):
            spec, headroom = for_request(spec, cost, self._scheduler.memory.capacity - needed)
            planned, needed = planned._replace(spec=spec), needed + headroom
        return planned, needed - overflow

    def drafts(self, context: RequestContext, planned: Planned) -> dict[int, ResidentTensor]:
        """The outputs that are to be stored, by their positions, with room on disk for them."""
        owner, drafts = context.owner, {}
        for at, (target, form) in enumerate(zip(planned.call.into, planned.cost.outputs)):
            if target:
                drafts[at] = self._tensors.draft(owner, self._tensors.own_name(owner, target), form)
                context.held.enter_context(drafts[at].file)
        return drafts

    async def operands(
        self, context: RequestContext, body: RequestBody, planned: Planned, needed: int
    ) -> list[Array]:
        """Reserve the memory that is `needed`, and then read the operands."""
        call, _, _, resident, memory = planned
        copies = context.held.enter_context(self._cache.use(resident.values())) if resident else {}
        needed += bytes_in(copy.tensor.form for copy in copies.values() if not copy.is_cached)
        if needed > self._scheduler.memory.capacity:
            raise OverloadError(
                "other requests are using the part of max_cache_bytes that the resident operands "
                "need, and they do not fit max_memory_bytes",
                "max_cache_bytes",
            )
        await body.reserve(memory, needed)

        arrays = [await body.read_tensor(form) for form in call.tensors.streamed]
        await body.finish()
        arrays += call.tensors.inline
        loaded = {file: await each.array() for file, each in copies.items()}
        return [
            arrays[n] if isinstance(n, int) else loaded[resident[n].file] for n in call.operands
        ]


async def keep_only(memory: Reservation, array_bytes: int, spec: Any) -> None:
    """Shrink the reservation for decoding to what came of it: arrays, and a spec to be planned."""
    spare = memory.amount - array_bytes
    await memory.resize(array_bytes + (min(footprint(spec), spare) if spec and spare > 0 else 0))


def bytes_in(forms: Iterable[TensorForm]) -> int:
    return sum(form.nbytes for form in forms)
