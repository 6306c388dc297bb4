"""From a request's body to work that may run, in the order: decode, plan, reserve, read.

A binary body's data is read last, so a request is refused on its header alone.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from einfold.errors import OverloadError
from einfold.executor.backend import Array
from einfold.executor.interruption import look
from einfold.planner.form import Form
from einfold.schemas.footprint import footprint
from einfold.schemas.names import Reference
from einfold.server import decode
from einfold.server.body import RequestBody
from einfold.server.budget import Reservation
from einfold.server.programs import ProgramSpec
from einfold.server.scheduler import Scheduler
from einfold.server.settings import Settings
from einfold.server.spec import is_long, with_headroom
from einfold.server.tensor_cache import TensorCache
from einfold.server.tensors import ResidentTensor, ResidentTensors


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

    async def fit_request(
        self, spec: Any, cost: Any, operand_bytes: int, body: RequestBody
    ) -> tuple[Any, Any, int]:
        """The spec and the cost with which a request can run, and the memory that it then needs.
        Only what an idle server could not do is refused."""
        require, subject = self._settings.require, "the plan has {} multiply-adds"
        require("max_multiply_adds", cost.multiply_adds, subject, "; submit it as a job")
        spec, fitted = await self._scheduler.fit(spec, cost, operand_bytes, body)
        if fitted is not cost:
            subject = f"sliced to fit the server's memory, {subject}"
            require("max_multiply_adds", fitted.multiply_adds, subject, "; submit it as a job")
        needed = self._scheduler.memory_needed(operand_bytes, fitted.peak_bytes, *fitted.outputs)
        if isinstance(spec, ProgramSpec):
            return spec, fitted, needed
        # The CPU's kernels can be stopped at any moment, and the other backends at a report.
        reports = spec.options.backend != "cpu" and (
            fitted.slice_count > 1 or is_long(spec, fitted)
        )
        if reports or spec.is_scaled:
            spec, headroom = with_headroom(spec, fitted, self._scheduler.memory.capacity - needed)
            needed += headroom
        if reports:
            spec = spec._replace(options=spec.options._replace(progress=lambda *_: look()))
        return spec, fitted, needed

    async def admit(
        self, context: RequestContext, body: RequestBody, model: type[BaseModel]
    ) -> tuple[Planned, int]:
        """A request as it can run, and the memory that it needs apart from resident operands."""
        call, spec, cost, resident, _ = planned = await self.plan(context, body, model)
        overflow = self._cache.overflow(resident.values())
        operand_bytes = bytes_in(call.tensors.forms) + overflow
        spec, cost, needed = await self.fit_request(spec, cost, operand_bytes, body)
        return planned._replace(spec=spec, cost=cost), needed - overflow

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

        arrays = [await body.read_array(form) for form in call.tensors.streamed]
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


def bytes_in(forms: Iterable[Form]) -> int:
    return sum(form.nbytes for form in forms)
