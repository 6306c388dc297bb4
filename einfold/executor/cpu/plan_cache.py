"""The fast path of direct calls, and the cache of their plans, which machine code reads."""

import os
from collections import defaultdict
from time import perf_counter
from typing import Any

from einfold.cache import MIB, on_release
from einfold.errors import ShapeError
from einfold.executor.cpu.loader import KernelTable, runtime
from einfold.executor.cpu.planner import direct_plan_of, network_of
from einfold.executor.cpu.plans import DirectTarget, is_view, read_signature
from einfold.executor.cpu.records import PLAN_SLOT_BITS
from einfold.executor.cpu.targets import target_of
from einfold.executor.patterns import has_tree, with_tree
from einfold.lazy import loading
from einfold.log import is_logged, log
from einfold.native.words import WORD, from_bytes
from einfold.planner.dtypes import DType
from einfold.planner.order.exact import MOST_ALWAYS_EXACT
from einfold.planner.order.goal import Goal

_Entry = tuple[bytes, bytes, bytes, DType | None]
_MOST_BYTES, _ENTRY_BYTES = 32 * MIB, 200


class PlanCache:
    """Making a plan again takes microseconds, so when the cache is full it is simply emptied."""

    def __init__(self) -> None:
        self._entries: list[_Entry | None] = [None] * 2**PLAN_SLOT_BITS
        self._bytes = 0
        self._targets: dict[int, tuple[DirectTarget, DType, KernelTable]] = {}
        self._planners: defaultdict[int, Any] = defaultdict(lambda: None)
        closure = self._entries, self._add, self._planners, is_logged
        self.run = runtime().built_in("run_any", runtime().allocator, *closure)
        """From a pattern, operands and `out` to the result, or to None for an indirect call."""
        on_release(self.clear)
        os.register_at_fork(after_in_child=self._forget_targets)  # It may be given other cores.

    def clear(self) -> None:
        self._entries[:], self._bytes = [None] * len(self._entries), 0
        self._forget_targets()

    def _forget_targets(self) -> None:
        self._targets.clear()
        self._planners.clear()

    def _add(self, slot: int, pattern: bytes, signature: bytes, key: int) -> _Entry:
        plan, dtype = self._plan(pattern, signature, key)
        self._bytes += len(pattern) + len(signature) + len(plan) + _ENTRY_BYTES
        if self._bytes > _MOST_BYTES:
            self.clear()
        entries, entry = self._entries, (pattern, signature, plan, dtype)
        entries[slot ^ 1], entries[slot] = entries[slot] or entries[slot ^ 1], entry
        return entry

    def _plan(self, pattern: bytes, signature: bytes, key: int) -> tuple[bytes, DType | None]:
        began, found = perf_counter(), self._targets.get(key)
        if found is None:
            promotion, call = from_bytes(pattern[:WORD])[0], read_signature(from_bytes(signature))
            if (found := target_of(promotion, call)) is None:
                return b"", None
        target, dtype, kernels = found
        try:
            if len(target.storages) - 1 > MOST_ALWAYS_EXACT and not has_tree(pattern):
                pattern = _ordered(pattern, signature)
            plan = pattern and direct_plan_of(pattern, signature, target)
        except ShapeError:
            return b"", None  # The engine will raise it, with the labels' own names.
        if plan and is_logged():
            shapes = [each.shape for each in read_signature(from_bytes(signature)).operands]
            log("planned", perf_counter() - began, f"{dtype} operands of shapes {shapes}")
        if plan and not is_view(plan):
            kernels.load_for(plan, [storage.conversion for storage in target.storages])
            self._targets[key] = found
            is_compiled = kernels.code.is_linked and direct_plan_of.is_linked
            if is_compiled and len(target.storages) - 1 <= MOST_ALWAYS_EXACT:
                self._planners[key] = direct_plan_of.machine_code, target, dtype
        return plan, dtype


def _ordered(pattern: bytes, signature: bytes) -> bytes:
    """The pattern with the order that a short search finds, or nothing if a long one would pay."""
    if (network := network_of(pattern, signature)) is None:
        return b""
    with loading():
        from einfold.planner.order.auto import short_search
        from einfold.planner.order.log_graph import default_graph

    found, is_final = short_search(default_graph(*network), Goal())
    return with_tree(pattern, found.tree) if is_final else b""


plans = PlanCache()
