"""A schedule bound to machine code."""

from collections.abc import Sequence
from functools import partial

from einfold.executor.allocation import BYTES_WORTH_RECYCLING
from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.cpu import loader, records
from einfold.executor.cpu.encode import Words, encode
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Schedule


class CpuRunner:
    """Runs a whole schedule in one compiled call."""

    def __init__(self, schedule: Schedule) -> None:
        problem, program = schedule.problem, schedule.code
        self._runtime = loader.runtime()
        address = partial(loader.kernel_address, program.machine.isa)
        self._words = encode(program, working_dtype(problem.dtype), len(problem.operands), address)
        self.nbytes = self._words.nbytes
        self._run = self._runtime.bind("run", self._words)

    def run(self, operands: Sequence[Array], result: Array) -> None:
        self._run(tuple(operands), result)

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> FastPath:
        entry, forms = "fast_path_into" if is_out else "fast_path", (*operands, result)
        words, encoded = Words(records.Signature), []
        for shape, strides, dtype in forms:
            reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
            start = sum(reach for reach in reaches if reach < 0)
            end = sum(reaches) - start + dtype.itemsize
            encoded.append(
                records.Form(id(dtype), len(shape), words.add([shape, strides])[0], start, end)
            )
        is_large = encoded[-1].end >= BYTES_WORTH_RECYCLING
        head = records.Signature(
            program=self._words.ctypes.data,
            variables=len(forms) - 1,
            forms=words.add(encoded)[0],
            constants=words.add([[array.ctypes.data for array in constants]])[0],
            allocator=self._runtime.allocator if is_large else 0,
        )
        return self._runtime.bind(entry, words.finish(head), self._words, forms, tuple(constants))
