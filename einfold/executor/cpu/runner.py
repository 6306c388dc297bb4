"""A schedule bound to machine code."""

from collections.abc import Sequence

from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.cpu.internals import dtype_code
from einfold.executor.cpu.loader import kernel_table, runtime
from einfold.executor.cpu.numbering import Family
from einfold.executor.cpu.planning import program_of
from einfold.executor.cpu.plans import Layout, add_delivery, write_signature
from einfold.native.words import to_bytes
from einfold.planner.cpu.problem import CpuProblem


class CpuRunner:
    """Runs a whole schedule in one compiled call."""

    def __init__(self, problem: CpuProblem, family: Family) -> None:
        kernels = kernel_table(family)
        self._program = program_of(problem, kernels.address)
        kernels.load_for(self._program)
        self.nbytes = 2 * len(self._program)  # A fast path has a copy.
        self._run = runtime().built_in("run", self._program)

    def run(self, operands: Sequence[Array], result: Array, factors: None = None) -> None:
        self._run(tuple(operands), result)

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> FastPath:
        layouts = [Layout(dtype_code(dtype), *axes) for *axes, dtype in (*operands, result)]
        signature = to_bytes(write_signature(layouts[: len(operands) + is_out], is_out))
        delivery = add_delivery([], layouts[:-1], layouts[-1], result.dtype.itemsize, False)
        closure = signature, self._program + to_bytes(delivery), result.dtype, tuple(constants)
        return runtime().built_in("run_if_same", runtime().allocator, *closure)
