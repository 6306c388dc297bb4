"""A list of operations, planned for this CPU and bound to machine code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from einfold.executor.backend import Array, ArrayForm
from einfold.executor.cpu.graphs.encode import Encoder
from einfold.executor.cpu.internals import dtype_code
from einfold.executor.cpu.loader import runtime
from einfold.executor.cpu.plans import Layout, Signature, write_signature
from einfold.executor.host import cache_bytes, worker_count
from einfold.native.words import to_bytes
from einfold.planner.form import Form
from einfold.planner.graphs.grouping import group
from einfold.planner.graphs.operations import Buffer, Group, Operation, Target
from einfold.planner.graphs.storage import place


class OperationList(NamedTuple):
    operations: Sequence[Operation]
    buffers: Sequence[Buffer]
    literals: bytes
    inputs: Sequence[ArrayForm]
    outputs: Sequence[Form]
    """They are row-major."""


class GraphRunner:
    def __init__(self, listed: OperationList, most_bytes: int | None = None) -> None:
        target = Target(cache_bytes(), worker_count(), most_bytes)
        groups = group(listed.operations, listed.buffers, target)
        placed = place(groups, listed.buffers, target)
        encoder = Encoder(placed, len(listed.inputs), listed.outputs, target.workers)
        self._listed, self._code = listed, encoder.graph(listed.literals)
        self.groups: Sequence[Group] = groups
        self.workspace_bytes, self.nbytes = encoder.workspace_bytes, len(self._code)

    def bound(self, constants: Sequence[Array]) -> Callable[[tuple[Any, ...]], Any]:
        """The function from a tuple of the other inputs to a tuple of new outputs. It gives None
        unless they are plain, aligned arrays of the forms that were planned for."""
        _, _, _, inputs, outputs = self._listed
        given = inputs[: len(inputs) - len(constants)]
        layouts = [Layout(dtype_code(dtype), shape, strides) for shape, strides, dtype in given]
        signature = to_bytes(write_signature(Signature(layouts, None, False)))
        dtypes = tuple(form.dtype for form in outputs)
        closure = runtime().allocator, signature, self._code, dtypes, tuple(constants)
        return runtime().built_in("run_graph", *closure)
