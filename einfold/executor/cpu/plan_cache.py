"""The fast path of direct calls, and the cache of their plans, which machine code reads."""

import os
from time import perf_counter
from typing import Any

from einfold.cache import MIB, on_release
from einfold.errors import ShapeError
from einfold.executor.cpu.backend import CpuBackend
from einfold.executor.cpu.direct import Target
from einfold.executor.cpu.loader import kernel_table, runtime
from einfold.executor.cpu.numbering import Family
from einfold.executor.cpu.planning import direct_plan_of
from einfold.executor.cpu.plans import is_view, read_signature
from einfold.executor.cpu.records import PLAN_SLOT_BITS
from einfold.executor.host import cache_bytes, instruction_set, worker_count
from einfold.log import is_logged, log
from einfold.native.deferred import Deferred
from einfold.native.words import from_bytes
from einfold.planner.cpu.machine import machine_of
from einfold.planner.dtypes import DType, is_half
from einfold.planner.semiring import SUM_PRODUCT

_Entry = tuple[bytes, bytes, bytes]
_MOST_BYTES, _ENTRY_BYTES = 32 * MIB, 200
_LARGEST_SHARE = 16  # A tensor of more than memory over this may have to be sliced.


class PlanCache:
    """Making a plan again takes microseconds, so when the cache is full it is simply emptied."""

    def __init__(self) -> None:
        self._entries: list[_Entry | None] = [None] * 2**PLAN_SLOT_BITS
        self._bytes = 0
        self._targets: dict[DType, tuple[Target, Deferred]] = {}
        self.run = runtime().built_in("run_any", runtime().allocator, self._entries, self._add)
        """From a pattern, operands and `out` to the result, or to None for an indirect call."""
        on_release(self.clear)
        os.register_at_fork(after_in_child=self._targets.clear)  # It may be given other cores.

    def clear(self) -> None:
        self._entries[:], self._bytes = [None] * len(self._entries), 0
        self._targets.clear()

    def _add(self, slot: int, pattern: bytes, signature: bytes, dtype: DType) -> _Entry:
        plan: Any = NotImplemented
        known = self._targets.get(dtype)
        if known and known[1].is_linked and not is_logged():  # `_plan` would add nothing but time.
            plan = direct_plan_of.machine_code(pattern, signature, known[0])
        if plan is NotImplemented:
            plan = self._plan(pattern, signature, dtype)
        self._bytes += len(pattern) + len(signature) + len(plan) + _ENTRY_BYTES
        if self._bytes > _MOST_BYTES:
            self.clear()
        entries, entry = self._entries, (pattern, signature, plan)
        entries[slot ^ 1], entries[slot] = entries[slot] or entries[slot ^ 1], entry
        return entry

    def _plan(self, pattern: bytes, signature: bytes, dtype: DType) -> bytes:
        has_kernels = dtype.char in "?bBhHiIlLqQfdFD" or is_half(dtype)
        if not (has_kernels and dtype.isnative and CpuBackend().storage_dtype(dtype) == dtype):
            return b""
        began, family = perf_counter(), Family(instruction_set(), dtype, SUM_PRODUCT)
        kernels = kernel_table(family)
        machine = machine_of(*family, cache_bytes(), worker_count())
        target = Target(machine, kernels.address, CpuBackend.capacity // _LARGEST_SHARE)
        try:
            plan = direct_plan_of(pattern, signature, target)
        except ShapeError:
            return b""  # The engine will raise it, with the labels' own names.
        if plan:
            shapes = [each.shape for each in read_signature(from_bytes(signature))[0]]
            log("planned", perf_counter() - began, f"{dtype} operands of shapes {shapes}")
        if plan and not is_view(plan):
            kernels.load_for(plan)
        self._targets[dtype] = target, kernels.code
        return plan


plans = PlanCache()
