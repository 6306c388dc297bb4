"""A schedule bound to machine code."""

from collections.abc import Sequence
from functools import partial

from einfold.executor.allocation import BYTES_WORTH_RECYCLING
from einfold.executor.backend import Array, ArrayForm, Shortcut
from einfold.executor.cpu import kits, loader, records
from einfold.executor.cpu.encode import Words, encode
from einfold.planner.cpu.light import LIGHT_DTYPES
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Schedule
from einfold.planner.semiring import SUM_PRODUCT


class CompiledExecutable:
    """Runs a whole schedule in one compiled call."""

    def __init__(self, schedule: Schedule) -> None:
        problem, program = schedule.problem, schedule.code
        self._runtime = loader.runtime()
        address = partial(loader.kernel_address, program.machine.isa)
        self._words = encode(program, working_dtype(problem.dtype), len(problem.operands), address)
        if problem.dtype.char in LIGHT_DTYPES and problem.semiring == SUM_PRODUCT:
            kits.admit(problem.dtype)
        self._run = self._runtime.bind("run", self._words)

    def run(self, operands: Sequence[Array], result: Array) -> None:
        self._run((*operands, result))

    def shortcut(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], result: ArrayForm
    ) -> Shortcut:
        return self._bind("shortcut", (*operands, result), tuple(constants))

    def shortcut_into(
        self, operands: Sequence[ArrayForm], constants: Sequence[Array], out: ArrayForm
    ) -> Shortcut:
        return self._bind("shortcut_into", (*operands, out), tuple(constants))

    def _bind(self, entry: str, forms: Sequence[ArrayForm], constants: Sequence[Array]) -> Shortcut:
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
        return self._runtime.bind(entry, words.finish(head), self._words, forms, constants)
