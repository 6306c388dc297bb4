"""Admission and scheduling: what may run, and on which thread or process."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect

from einfold.api.contraction import Contraction
from einfold.cache import MIB, Cache
from einfold.errors import LimitError, MemoryLimitError, OutOfMemoryError
from einfold.executor.backend import Array
from einfold.executor.devices import Device
from einfold.executor.interruption import run_until
from einfold.planner.render import format_bytes
from einfold.program.graph import Graph
from einfold.program.primitives.contracting import Contracting
from einfold.program.primitives.sparse import SparseEinsum
from einfold.schemas.footprint import footprint
from einfold.schemas.forms import HostTensor, TensorForm, checked_form, dense_forms
from einfold.schemas.text import Text
from einfold.server.body import RequestBody
from einfold.server.budget import Budget, Reservation, Slots
from einfold.server.programs import (
    Fusion,
    Loaded,
    ProgramCost,
    ProgramSpec,
    program_cost,
    run_program,
)
from einfold.server.settings import Settings
from einfold.server.spec import (
    ContractionCost,
    ContractionSpec,
    contract,
    contraction_cost,
    on_host,
    prepare,
    within_work,
)
from einfold.server.workers import WorkerDiedError, Workers

_Value = TypeVar("_Value")
_Spec = TypeVar("_Spec", bound=ContractionSpec | ProgramSpec)

# Decoding holds the interpreter's lock for some 50 ns a byte.
_TEXT_BYTES_ON_LOOP = 4 * 2**10
_TEXT_BYTES_ON_THREAD = 128 * 2**10
_MEMORY_PER_TEXT_BYTE = 32  # At worst: "[]," is 3 bytes, and an empty list with its slot is 80.
# Within these, einfold's own search takes a few milliseconds, and needs no process to stop it.
_QUICK_OPERANDS = 6
_QUICK_AXES = 128
_QUICK_STEPS = 64  # Of a program.
# Fitting a limit lowers many times, and with `sizes` one axis can have any number of labels.
_SLOW_OPTIONS = ("time_limit", "memory_limit", "max_size", "sizes")
# Contractions of a few milliseconds have threads of their own, and never queue behind long ones.
_LIGHT_MULTIPLY_ADDS = 10**7
_LIGHT_BYTES = 4 * 2**20
_LIGHT_THREADS = 4
_LIGHT_RESERVATIONS = (
    256  # As many as requests may be open by default. Matters only in a small budget.
)
# Once compiled, these take 1 to 40 microseconds: less of the event loop's time than handing them to
# a thread does, and waking that thread would add a third to the request's latency.
_TINY_MULTIPLY_ADDS = 2**13
_TINY_BYTES = 2**15
# Each of the four caches may take this part of `max_memory_bytes`, up to what two of the longest
# programs need.
_CACHE_SHARE = 32
_MOST_CACHE_BYTES = 256 * MIB
_COMPILED_BYTES = 32 * 2**10  # What the plan and the tables of a contraction's step take.


class Scheduler:
    """Owns the memory budget, the threads and the worker processes."""

    def __init__(self, settings: Settings) -> None:
        light = min(_LIGHT_BYTES, settings.max_memory_bytes // _LIGHT_RESERVATIONS)
        self.memory = Budget("max_memory_bytes", settings.max_memory_bytes, light)
        self.slots = [Slots("max_running", settings.max_running) for _ in range(3)]
        self._running, self._searching, self._decoding = self.slots
        self.text_bytes = 0
        """The bytes of JSON and of headers that have come, and have no reservation yet."""
        self._text_allowance = settings.max_memory_bytes // 8
        self._past_allowance = Budget("max_memory_bytes", 1)
        self._settings = settings
        self._within_work: Callable[..., list[HostTensor]]
        self._within_work = partial(within_work, settings, "max_multiply_adds")
        self._light = ThreadPoolExecutor(_LIGHT_THREADS, "einfold-light")
        self._heavy = ThreadPoolExecutor(settings.max_requests, "einfold-heavy")
        self._workers = Workers()
        self._cache_bytes = min(settings.max_memory_bytes // _CACHE_SHARE, _MOST_CACHE_BYTES)
        # Calls that differ only in their data have the same header.
        self._headers: Cache[Hashable, Any] = Cache(self._cache_bytes)
        self._costs: Cache[ContractionSpec | ProgramSpec, ContractionCost | ProgramCost] = Cache(
            self._cache_bytes
        )
        self._tiny: Cache[ContractionSpec, Contraction] = Cache(self._cache_bytes)
        self._programs: Cache[tuple[Graph, Fusion, Device], Loaded] = Cache(self._cache_bytes)

    def close(self) -> None:
        self._workers.close()
        for threads in (self._light, self._heavy):
            threads.shutdown(wait=False, cancel_futures=True)

    def reservation(self, budget: Budget, owner: str) -> Reservation:
        return Reservation(budget, self._settings.max_wait_seconds, owner)

    async def decode(
        self,
        body: RequestBody,
        memory: Reservation,
        decoder: Callable[..., _Value],
        *arguments: Any,
    ) -> _Value:
        """Read the body's text, and call `decoder(text, settings, *arguments)`."""
        text = await self._read_text(body, memory)
        if len(text) <= _TEXT_BYTES_ON_LOOP:
            if not body.is_binary:
                return decoder(text, self._settings, *arguments)
            key = decoder, bytes(text), arguments
            if (decoded := self._headers.get(key)) is None:
                decoded = decoder(text, self._settings, *arguments)
                self._keep(self._headers, key, decoded, len(text) + footprint(decoded))
            return decoded
        arguments = (text, self._settings, *arguments)
        if len(text) <= _TEXT_BYTES_ON_THREAD:
            return await self._run_light(decoder, *arguments)
        return await self._in_worker(self._decoding, body, None, decoder, *arguments)

    async def search(
        self, planner: Callable[[_Spec], _Value], spec: _Spec, body: RequestBody
    ) -> _Value:
        """Call a function that plans, within the limit on search time, while the client stays."""
        seconds = self._settings.max_search_seconds
        if _is_quick(spec):
            return await self._run_light(planner, spec)
        try:
            return await self._in_worker(self._searching, body, seconds, planner, spec)
        except TimeoutError:
            raise LimitError(
                f"planning took longer than max_search_seconds={seconds:g}; "
                "use a quicker strategy, or send a path",
                "max_search_seconds",
            ) from None

    async def cost(self, spec: Any, body: RequestBody) -> Any:
        """The `ContractionCost` of a `ContractionSpec`, or the `ProgramCost` of a `ProgramSpec`."""
        planner: Any = program_cost
        if isinstance(spec, ContractionSpec):
            planner, spec = contraction_cost, spec._replace(alpha=None)
        if (cost := self._costs.get(spec)) is None:
            cost = await self.search(planner, spec, body)
            self._keep(self._costs, spec, cost, footprint(spec, cost))
        return cost

    def memory_needed(self, operand_bytes: int, working_bytes: int, *results: TensorForm) -> int:
        """The sum of the three. Raises if the budget could never hold it."""
        result_bytes = sum(form.nbytes for form in results)
        total = operand_bytes + working_bytes + result_bytes
        if total > self.memory.capacity:
            raise MemoryLimitError(
                f"the result needs {format_bytes(result_bytes)}, the steps "
                f"{format_bytes(working_bytes)} and the operands {format_bytes(operand_bytes)}, "
                f"past max_memory_bytes={format_bytes(self.memory.capacity)}",
                "max_memory_bytes",
            )
        for form in results:
            for each in dense_forms(form):
                checked_form(*each, "the result")
        return total

    async def contract(
        self,
        spec: ContractionSpec,
        cost: ContractionCost,
        operands: list[Array],
        body: RequestBody,
    ) -> list[HostTensor]:
        """Run a contraction whose memory is reserved, for as long as its client stays."""
        nbytes = cost.peak_bytes + sum(each.nbytes for each in (*cost.outputs, *operands))
        if (
            cost.multiply_adds <= _TINY_MULTIPLY_ADDS
            and nbytes <= _TINY_BYTES
            and len(operands) <= _QUICK_OPERANDS
            and spec.options.backend == self._settings.backend == "cpu"
            and not (spec.is_scaled or spec.sparse_counts)
        ):
            factors, spec = spec.factors, spec._replace(alpha=None)
            if (ready := self._tiny.get(spec)) is None:
                ready = await self._run_light(prepare, spec, cost.order)
                self._keep(
                    self._tiny, spec, ready, footprint(spec) + _COMPILED_BYTES * len(operands)
                )
            return [on_host(ready(*operands, **factors))]
        is_light = cost.multiply_adds <= _LIGHT_MULTIPLY_ADDS and nbytes <= _LIGHT_BYTES
        is_light &= len(spec.sparse_counts) < 2  # Otherwise its cost is only an estimate.
        return await self.run(
            is_light, body, self._within_work, contract, spec, cost.order, operands
        )

    async def run_program(
        self,
        spec: ProgramSpec,
        cost: ProgramCost,
        operands: list[Array],
        body: RequestBody,
    ) -> list[HostTensor]:
        """Run a program whose memory is reserved, for as long as its client stays."""
        nbytes = cost.peak_bytes + sum(each.nbytes for each in (*cost.outputs, *operands))
        is_light = cost.multiply_adds <= _LIGHT_MULTIPLY_ADDS and nbytes <= _LIGHT_BYTES
        arguments = self._load, cost, spec.options["backend"], operands
        return await self.run(
            is_light and _is_quick(spec), body, self._within_work, run_program, *arguments
        )

    async def run(
        self,
        is_light: bool,
        body: RequestBody,
        function: Callable[..., _Value],
        *arguments: Any,
    ) -> _Value:
        """Call a function on a thread. Unless it `is_light`, it waits its turn, and is stopped if
        its client leaves."""
        if is_light:
            return await self._run_light(function, *arguments)
        with self.reservation(self._running, body.owner) as slot:
            await body.reserve(slot, 1)
            stop, loop = threading.Event(), asyncio.get_running_loop()
            running = loop.run_in_executor(self._heavy, run_until, stop, function, *arguments)
            try:
                return await body.unless_client_leaves(asyncio.shield(running))
            except ClientDisconnect:
                stop.set()  # Its memory and its slot are in use until its thread has seen this.
                await asyncio.gather(running, return_exceptions=True)
                raise

    async def _read_text(self, body: RequestBody, memory: Reservation) -> Text:
        """Read the body's text, and return it once `memory` is enough to decode it.

        Text that is still coming has an allowance of its own. When that is used up, one request at
        a time goes on. If all waited for memory, each could be holding what the others need.
        """
        counted = 0

        async def on_received(nbytes: int) -> None:
            nonlocal counted
            self.text_bytes += nbytes - counted
            counted = nbytes
            if nbytes > _TEXT_BYTES_ON_THREAD and self.text_bytes > self._text_allowance:
                await turn.resize(1)

        try:
            with self.reservation(self._past_allowance, body.owner) as turn:
                body.reservations += turn, memory
                text = await body.read_text(on_received)
                if len(text) > _TEXT_BYTES_ON_LOOP:
                    needed = len(text) * _MEMORY_PER_TEXT_BYTE
                    await memory.resize(min(needed, self.memory.capacity))
                return text
        finally:
            self.text_bytes -= counted

    async def _run_light(self, function: Callable[..., _Value], *arguments: Any) -> _Value:
        return await asyncio.get_running_loop().run_in_executor(self._light, function, *arguments)

    def _load(self, cost: ProgramCost, device: Device) -> Loaded:
        graph, key = cost.graph, (cost.graph, cost.fusion, device)
        if (executable := self._programs.get(key)) is None:
            executable, forms = cost.fusion.load(graph, device), graph.forms
            compiled = {  # Equal contractions share what is compiled.
                (primitive, *(forms[n] for n in operands)): max(len(operands) - 1, 1)
                for primitive, operands, _ in graph.steps
                if isinstance(primitive, Contracting)
            }
            nbytes = 2 * footprint(graph) + _COMPILED_BYTES * sum(compiled.values())
            self._keep(self._programs, key, executable, nbytes)
        return executable

    def _keep(self, cache: Cache[Any, _Value], key: Hashable, value: _Value, nbytes: int) -> None:
        if nbytes <= self._cache_bytes:  # A cache would keep its newest entry, however large.
            cache.put(key, value, nbytes)

    async def _in_worker(
        self,
        slots: Slots,
        body: RequestBody,
        timeout: float | None,
        function: Callable[..., _Value],
        *arguments: Any,
    ) -> _Value:
        with self.reservation(slots, body.owner) as slot:
            await body.reserve(slot, 1)
            try:
                working = self._workers.run(function, *arguments, timeout=timeout)
                return await body.unless_client_leaves(working)
            except WorkerDiedError:
                raise OutOfMemoryError(
                    "the process that read or planned the request was killed, "
                    "most likely for want of memory"
                ) from None


def _is_quick(spec: ContractionSpec | ProgramSpec) -> bool:
    """Whether planning needs no process to stop it."""
    if isinstance(spec, ContractionSpec):
        is_short = len(spec.equation) <= _TEXT_BYTES_ON_LOOP
        searches: list[tuple[Mapping[str, Any], Sequence[Any]]]
        searches = [(spec.options._asdict(), [form.shape for form in spec.forms])]
    else:
        is_short = len(spec.graph.steps) <= _QUICK_STEPS
        searches = [
            (
                {
                    "optimize": "auto",
                    **spec.options,
                    **step.options,
                    **step.subscripts.spelled()[1],
                },
                step.subscripts.terms,
            )
            for step, _, _ in spec.graph.steps
            if isinstance(step, Contracting | SparseEinsum)
        ]
    return is_short and all(
        (options["optimize"] == "auto" or not isinstance(options["optimize"], str))
        and not any(map(options.get, _SLOW_OPTIONS))
        and len(terms) <= _QUICK_OPERANDS
        and sum(map(len, terms)) <= _QUICK_AXES
        for options, terms in searches
    )
