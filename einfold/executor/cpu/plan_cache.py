"""The fast path of direct calls, and the cache of their plans, which machine code reads."""

import os
from time import perf_counter
from types import MethodType
from typing import NamedTuple

from einfold.cache import MIB, on_release
from einfold.errors import ShapeError
from einfold.executor.backend import FastPath
from einfold.executor.cpu.backend import CpuBackend
from einfold.executor.cpu.direct import ANY_DTYPE, write_pattern
from einfold.executor.cpu.internals import dtype_code
from einfold.executor.cpu.loader import KernelTable, kernel_table, runtime
from einfold.executor.cpu.numbering import Family
from einfold.executor.cpu.planning import direct_plan_of
from einfold.executor.cpu.plans import is_view, read_signature
from einfold.executor.cpu.records import PLAN_SLOT_BITS
from einfold.executor.host import cache_bytes, instruction_set, worker_count
from einfold.log import is_logged, log
from einfold.native.words import from_bytes, to_bytes
from einfold.planner.cpu.machine import Machine, machine_of
from einfold.planner.dtypes import DType, is_half
from einfold.planner.order.graph import Tree
from einfold.planner.parse import Equation
from einfold.planner.semiring import SUM_PRODUCT

_Entry = tuple[bytes, bytes, bytes]
_MOST_BYTES, _ENTRY_BYTES = 32 * MIB, 200
_LARGEST_SHARE = 16  # A tensor of more than memory over this may have to be sliced.


class _Target(NamedTuple):
    machine: Machine
    kernels: KernelTable


class _PlanCache:
    """Making a plan again takes microseconds, so when the cache is full it is simply emptied."""

    def __init__(self) -> None:
        self._entries: list[_Entry | None] = [None] * 2**PLAN_SLOT_BITS
        self._bytes = 0
        self._targets: dict[DType, _Target | None] = {}
        self._most_tensor_bytes = CpuBackend.capacity // _LARGEST_SHARE
        self.run = runtime().built_in("run_any", runtime().allocator, self._entries, self._add)
        on_release(self.clear)
        os.register_at_fork(after_in_child=self._targets.clear)  # It may get other cores.

    def clear(self) -> None:
        self._entries[:], self._bytes = [None] * len(self._entries), 0
        self._targets.clear()

    def _add(self, slot: int, pattern: bytes, signature: bytes, dtype: DType) -> _Entry:
        began, plan = perf_counter(), b""
        if target := self._targets.get(dtype) or self._target(dtype):
            machine, kernels = target
            try:  # noqa: SIM105  `suppress` would take a tenth of the time.
                plan = direct_plan_of(
                    pattern, signature, machine, kernels.address, self._most_tensor_bytes
                )
            except ShapeError:
                pass  # The engine will raise it, with the labels' own names.
            if not kernels.code.is_linked and plan and not is_view(plan):
                kernels.load_for(plan)
        self._bytes += len(pattern) + len(signature) + len(plan) + _ENTRY_BYTES
        if self._bytes > _MOST_BYTES:
            self.clear()
        entries, entry = self._entries, (pattern, signature, plan)
        entries[slot ^ 1], entries[slot] = entries[slot] or entries[slot ^ 1], entry
        if plan and is_logged():
            shapes = [each.shape for each in read_signature(from_bytes(signature))[0]]
            log("planned", perf_counter() - began, f"{dtype} operands of shapes {shapes}")
        return entry

    def _target(self, dtype: DType) -> _Target | None:
        has_kernels = dtype.char in "?bBhHiIlLqQfdFD" or is_half(dtype)
        if not (has_kernels and dtype.isnative and CpuBackend().storage_dtype(dtype) == dtype):
            return None
        family = Family(instruction_set(), dtype, SUM_PRODUCT)
        machine = machine_of(*family, cache_bytes(), worker_count())
        return self._targets.setdefault(dtype, _Target(machine, kernel_table(family)))


_plans = _PlanCache()


def direct_path(
    equation: Equation, dtype: DType | None, order: str, most_workspace_bytes: int, tree: Tree
) -> FastPath:
    """A fast path for any shapes and strides. `tree` is empty if the order is to be searched."""
    code = ANY_DTYPE if dtype is None else dtype_code(dtype)
    pattern = to_bytes(write_pattern(equation, code, order, most_workspace_bytes, tree))
    return MethodType(_plans.run, pattern)
