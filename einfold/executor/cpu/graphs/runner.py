"""A list of operations, planned for this CPU and bound to machine code."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from einfold.executor.backend import Array, Backend
from einfold.executor.cpu.backend import cpu_problem
from einfold.executor.cpu.graphs.encode import Encoder
from einfold.executor.cpu.graphs.loops import has_loop
from einfold.executor.cpu.internals import dtype_code
from einfold.executor.cpu.loader import runtime
from einfold.executor.cpu.planner import summary_of
from einfold.executor.cpu.plans import Layout, Signature, write_signature
from einfold.executor.graphs import OperationList, problem_of
from einfold.executor.host import cache_bytes, worker_count
from einfold.native.words import to_bytes
from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.graphs.cuts import CachePolicy
from einfold.planner.graphs.grouping import group
from einfold.planner.graphs.operations import Group, Operation
from einfold.planner.graphs.storage import place
from einfold.planner.graphs.unpacking import with_vector_products
from einfold.planner.lowering import layout_of


class CpuFuser:
    reduces_by_ufunc, most_unrolled_terms = True, 0
    has_loop = staticmethod(has_loop)

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def best_layout(self, operation: Operation) -> Labels:
        steps, _ = summary_of(cpu_problem(problem_of(operation), worker_count())[0])
        return layout_of(dict(steps[-1][2]))

    def readable(self, array: Array) -> Array:
        """It gets the usual one of equal dtypes, such as `long` and `long long`."""
        array, usual = np.asarray(array), _usual(array.dtype)
        is_whole = array.flags.aligned and not any(n % array.itemsize for n in array.strides)
        return array.view(usual) if is_whole and array.dtype.isnative else array.astype(usual)

    def plan(self, listed: OperationList, most_bytes: int | None) -> "CpuGraphRunner":
        return CpuGraphRunner(listed, CachePolicy(cache_bytes(), worker_count(), most_bytes))


class CpuGraphRunner:
    def __init__(self, listed: OperationList, policy: CachePolicy) -> None:
        buffers = list(listed.buffers)
        operations = list(with_vector_products(listed.operations, buffers))
        self.groups: Sequence[Group] = group(operations, buffers, policy)
        placed = place(self.groups, buffers, policy)
        inputs = len(listed.inputs) + len(listed.constants)
        encoder = Encoder(placed, inputs, listed.outputs, policy.workers)
        self._listed, self._code = listed, encoder.graph(listed.literals)
        self.workspace_bytes, self.nbytes = encoder.workspace_bytes, len(self._code)

    def fast_path(self) -> Callable[[tuple[Any, ...]], Any]:
        *_, inputs, constants, outputs = self._listed
        layouts = [Layout(dtype_code(_usual(dtype)), *axes) for *axes, dtype in inputs]
        signature = to_bytes(write_signature(Signature(layouts, None, False)))
        dtypes = tuple(form.dtype for form in outputs)
        closure = runtime().allocator, signature, self._code, dtypes, tuple(constants)
        return runtime().built_in("run_graph", *closure)


@cache
def _usual(dtype: DType) -> DType:
    return read_dtype(dtype.name)
