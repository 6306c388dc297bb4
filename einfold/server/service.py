"""What the routes do, from a body to a value, in the order: decode, admit, reserve, read, run.

A binary body's data is read last, so a request is refused on its header alone.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from pydantic import BaseModel

from einfold.errors import OverloadError
from einfold.executor.backend import Array
from einfold.executor.backends import choose_backend
from einfold.planner.form import Form
from einfold.program.pytree import PyTree
from einfold.schemas.binary import sole_header, write_header
from einfold.schemas.footprint import footprint
from einfold.schemas.forms import Chunk, HostArray, chunks_of
from einfold.schemas.models import EinsumRequest, JobRequest, ProgramRequest
from einfold.schemas.programs import outputs_header
from einfold.server import decode, disk
from einfold.server.body import RequestBody
from einfold.server.budget import Reservation
from einfold.server.database import Database, explaining_start
from einfold.server.files import File, Files
from einfold.server.jobs import JobRecord, Jobs, JobStatus
from einfold.server.programs import ProgramSpec, describe_program
from einfold.server.scheduler import Scheduler
from einfold.server.settings import Settings, fit_to_machine
from einfold.server.spec import plan_as_json
from einfold.server.tensors import ResidentTensor, ResidentTensors, TensorCache
from einfold.server.work import JobWork, describe_work, may_report_progress


@dataclass
class RequestContext:
    """What belongs to one request."""

    owner: str
    held: ExitStack
    """The reservations and files that are let go once the reply is sent."""
    may_have_committed: bool = False
    """Whether a lasting write has begun, which goes through even if the request is cancelled."""


class _Admitted(NamedTuple):
    """A request that is decoded and planned, and whose data is still to be read."""

    call: decode.DecodedRequest
    spec: Any
    cost: Any
    """A `ContractionSpec` and its `ContractionCost`, or a `ProgramSpec` and its `ProgramCost`."""
    resident: dict[str, ResidentTensor]
    memory: Reservation


class Service:
    """All the server's state. It is made before the event loop starts, and used only on it."""

    def __init__(self, settings: Settings) -> None:
        backend = choose_backend(settings.backend, None, np.dtype(float))
        self.settings = settings = fit_to_machine(settings, backend.capacity)
        self.device = backend.device
        self.database = Database(settings.data_dir)
        self.scheduler = Scheduler(settings)
        self.cache = TensorCache(settings.max_cache_bytes, backend.device)
        with explaining_start(settings.data_dir), ExitStack() as on_failure:
            on_failure.callback(self.database.close)
            self.files = Files(settings, self.database)
            self.tensors = ResidentTensors(self.database, self.files)
            self.jobs = Jobs(settings, self.database, self.files, self.scheduler.memory)
            self.files.remove_unused()
            on_failure.pop_all()

    async def close(self) -> None:
        await self.jobs.close()
        self.scheduler.close()
        self.database.close()

    async def plan(self, body: RequestBody) -> bytes:
        with self.scheduler.reservation(self.scheduler.memory, body.owner) as memory:
            spec = await self.scheduler.decode(body, memory, decode.decode_plan)
            await _keep_only(memory, 0, spec)
            return await self.scheduler.search(plan_as_json, spec, body)

    async def contract(
        self,
        context: RequestContext,
        body: RequestBody,
        is_disconnected: Callable[[], Awaitable[bool]],
    ) -> HostArray | ResidentTensor:
        """The result, or the resident tensor that it was stored as."""
        admitted = await self._admit(context, body, EinsumRequest)
        call, spec, cost, _, _ = admitted
        needed = self._needed_now(admitted, cost.result)
        target = None if call.into is None else self._allocate(context, call.into, cost.result)
        operands = await self._operands(context, body, admitted, needed)
        result = await self.scheduler.contract(spec, cost, operands, is_disconnected)
        if target is None:
            return result
        await _write(target.file, sole_header("tensor", target.form), body, [], [result])
        context.may_have_committed = True
        await self.tensors.assign(target)
        return target

    async def run_program(
        self,
        context: RequestContext,
        body: RequestBody,
        is_disconnected: Callable[[], Awaitable[bool]],
    ) -> tuple[list[HostArray], PyTree]:
        """The outputs, and how they nest."""
        admitted = await self._admit(context, body, ProgramRequest)
        _, spec, cost, _, _ = admitted
        needed = self._needed_now(admitted, *cost.outputs)
        operands = await self._operands(context, body, admitted, needed)
        return await self.scheduler.run_program(spec, cost, operands, is_disconnected), spec.results

    async def put(self, context: RequestContext, body: RequestBody, name: str) -> ResidentTensor:
        memory = self._memory(context)
        tensors = await self.scheduler.decode(body, memory, decode.decode_tensor, body.is_binary)
        await self._check_decoded(body, tensors, memory)
        target = self._allocate(context, name, tensors.forms[0])
        await _write(target.file, sole_header("tensor", target.form), body, *tensors)
        context.may_have_committed = True
        await self.tensors.assign(target)
        return target

    async def submit(self, context: RequestContext, body: RequestBody) -> JobRecord:
        self.jobs.require_queue_place(context.owner)
        call, spec, cost, resident, _ = await self._admit(context, body, JobRequest)
        subject = "the plan has {} multiply-adds"
        self.settings.require("max_job_multiply_adds", cost.multiply_adds, subject)
        forms = call.tensors.forms
        operand_bytes = _bytes(forms + [each.form for each in resident.values()])
        is_program = isinstance(spec, ProgramSpec)
        outputs = cost.outputs if is_program else [cost.result]
        slice_count = 1 if is_program else cost.slice_count
        remote_bytes = cost.peak_bytes if self.settings.cluster and slice_count > 1 else 0
        needed = self.scheduler.memory_needed(
            operand_bytes, cost.peak_bytes - remote_bytes, *outputs
        )

        def allocate(nbytes: int) -> File:
            return context.held.enter_context(self.files.allocate(context.owner, nbytes))

        header = (
            outputs_header(outputs, spec.results) if is_program else sole_header("result", *outputs)
        )
        result = allocate(len(header) + _bytes(outputs))
        inputs = [each.file for each in resident.values()]
        if forms:
            header = write_header({str(number): form for number, form in enumerate(forms)}, {})
            inputs.append(allocate(len(header) + _bytes(forms)))
            await _write(inputs[-1], header, body, *call.tensors)
        await body.finish()
        operands = [
            (resident[n].file.name, 0) if isinstance(n, str) else (inputs[-1].name, n)
            for n in call.operands
        ]
        # Only what the saved work names would be found again after a restart.
        named = dict(operands)
        inputs = [file for file in inputs if file.name in named]
        if is_program:
            work = JobWork(
                "", None, spec.options, operands, needed, False, describe_program(spec, cost)
            )
        else:
            in_stages = may_report_progress(spec, cost, self.scheduler.memory.capacity - needed)
            needed += cost.intermediate_bytes * in_stages
            work = describe_work(spec, cost.order, operands, needed, in_stages)
            work = work._replace(remote_bytes=remote_bytes)
        order = work.options.get("order", "C")
        status = JobStatus(result.name, result.nbytes, order, body.is_binary)
        status.is_program, status.slice_count = is_program, slice_count
        job = JobRecord(uuid4().hex, context.owner, status, result, inputs)
        context.may_have_committed = True
        await self.jobs.accept(job, work)
        return job

    async def load(self, context: RequestContext, file: File) -> list[HostArray]:
        """A resident tensor, or a job's results, for a reply in JSON."""
        self.settings.require("max_memory_bytes", file.nbytes, "the tensor takes {}")
        await self._memory(context).resize(file.nbytes)
        return await asyncio.to_thread(disk.load, file.record)

    async def _admit(
        self, context: RequestContext, body: RequestBody, model: type[BaseModel]
    ) -> _Admitted:
        """Decode and plan. The resident operands are held at the values that they have now."""
        memory = self._memory(context)
        call = await self.scheduler.decode(body, memory, decode.decode_call, body.is_binary, model)
        await self._check_decoded(body, call.tensors, memory, call.spec)
        resident = {
            n: self.tensors.get(context.owner, n) for n in call.operands if isinstance(n, str)
        }
        for tensor in resident.values():
            context.held.enter_context(tensor.file.hold())
        forms = call.tensors.forms
        spec = call.spec._replace(
            forms=tuple(resident[n].form if isinstance(n, str) else forms[n] for n in call.operands)
        )
        spec = spec if isinstance(spec, ProgramSpec) else spec.promoted()
        return _Admitted(call, spec, await self.scheduler.cost(spec, body), resident, memory)

    def _needed_now(self, admitted: _Admitted, *results: Form) -> int:
        """The memory for a request, apart from its resident operands. Only what an idle server
        could not do is refused for good."""
        call, _, cost, resident, _ = admitted
        subject, advice = "the plan has {} multiply-adds", "; submit it as a job"
        self.settings.require("max_multiply_adds", cost.multiply_adds, subject, advice)
        overflow = self.cache.overflow(resident.values())
        operand_bytes = _bytes(call.tensors.forms) + overflow
        return self.scheduler.memory_needed(operand_bytes, cost.peak_bytes, *results) - overflow

    async def _operands(
        self, context: RequestContext, body: RequestBody, admitted: _Admitted, needed: int
    ) -> list[Array]:
        """Reserve the memory that is `needed`, and then read the operands."""
        call, _, _, resident, memory = admitted
        copies = context.held.enter_context(self.cache.use(resident.values())) if resident else {}
        needed += _bytes([c.tensor.form for c in copies.values() if not c.is_cached])
        if needed > self.scheduler.memory.capacity:
            raise OverloadError(
                "other requests are using the part of max_cache_bytes that the resident operands "
                "need, and they do not fit max_memory_bytes",
                "max_cache_bytes",
            )
        await memory.resize(needed)

        arrays = [await body.read_array(form) for form in call.tensors.streamed]
        await body.finish()
        arrays += call.tensors.inline
        loaded = {name: await each.array() for name, each in copies.items()}
        return [loaded[n] if isinstance(n, str) else arrays[n] for n in call.operands]

    async def _check_decoded(
        self, body: RequestBody, tensors: decode.BodyTensors, memory: Reservation, spec: Any = None
    ) -> None:
        body.expect(tensors.streamed)
        nbytes = sum(array.nbytes for array in tensors.inline)
        self.settings.require("max_memory_bytes", nbytes, "the tensors in the JSON take {}")
        await _keep_only(memory, nbytes, spec)

    def _memory(self, context: RequestContext) -> Reservation:
        return context.held.enter_context(
            self.scheduler.reservation(self.scheduler.memory, context.owner)
        )

    def _allocate(self, context: RequestContext, name: str, form: Form) -> ResidentTensor:
        old = self.tensors.of(context.owner).get(name)
        nbytes = len(sole_header("tensor", form)) + form.nbytes
        file = self.files.allocate(context.owner, nbytes, old.file if old else None)
        return ResidentTensor(name, context.held.enter_context(file), form)


async def _keep_only(memory: Reservation, array_bytes: int, spec: Any) -> None:
    """Shrink the reservation for decoding to what came of it: arrays, and a spec to be planned."""
    spare = memory.amount - array_bytes
    await memory.resize(array_bytes + (min(footprint(spec), spare) if spec and spare > 0 else 0))


async def _write(
    file: File, header: bytes, body: RequestBody, streamed: list[Form], arrays: list[HostArray]
) -> None:
    """Write the header, the rest of the body, and then the arrays."""

    async def pieces() -> AsyncIterator[Chunk]:
        yield header
        async for piece in body.pieces(_bytes(streamed)):
            yield piece
        await body.finish()

    await file.write(pieces(), chain.from_iterable(map(chunks_of, arrays)))


def _bytes(forms: Sequence[Form]) -> int:
    return sum(form.nbytes for form in forms)
