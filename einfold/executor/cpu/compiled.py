"""A schedule bound to machine code."""

from collections.abc import Sequence
from math import prod

from einfold.executor.backend import Array, ArrayForm, Shortcut
from einfold.executor.cpu import loader, records
from einfold.executor.cpu.encode import Words, encode
from einfold.planner.lowering import Schedule

_BYTES_WORTH_ALIGNING = 2**17  # Switching allocators takes a third of a microsecond.


class CompiledExecutable:
    """Runs a whole schedule in one compiled call."""

    def __init__(self, schedule: Schedule) -> None:
        problem, program = schedule.problem, schedule.code
        self._runtime, kernels = loader.load(program.machine.isa, problem.dtype)
        self._words = encode(program, problem.dtype, len(problem.operands), kernels.address)
        self._run = self._runtime.bind("run", self._words)

    def run(self, operands: Sequence[Array], result: Array) -> None:
        self._run((*operands, result))

    def shortcut(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], result: ArrayForm
    ) -> Shortcut:
        words, forms = Words(records.Signature), (*operands, result)
        encoded = [
            records.Form(id(form.dtype), len(form.shape), words.add([form.shape, form.strides])[0])
            for form in forms
        ]
        is_large = prod(result.shape) * result.dtype.itemsize >= _BYTES_WORTH_ALIGNING
        head = records.Signature(
            program=self._words.ctypes.data,
            variables=len(operands),
            forms=words.add(encoded)[0],
            constants=words.add([[array.ctypes.data for array in constants]])[0],
            allocator=self._runtime.allocator if is_large else 0,
        )
        addressed = self._words, forms, tuple(constants)
        return self._runtime.bind("shortcut", words.finish(head), addressed)
