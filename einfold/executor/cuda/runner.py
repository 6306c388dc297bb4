"""A program on a GPU: its kernels, loaded when first needed, and how a call starts them."""

from collections.abc import Iterable, Sequence
from typing import Any

from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.cuda.compiler import Compilation
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.fast_paths import (
    Start,
    address_of,
    any_fast_path,
    out_fast_path,
    pair_fast_path,
)
from einfold.executor.cuda.launches import (
    ALIGNED,
    Variant,
    bind_program,
    program_sources,
)
from einfold.executor.cuda.loaded import LoadedProgram
from einfold.executor.cuda.source import Source, fits_32_bits
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.loops import VECTOR_BYTES, count
from einfold.planner.cuda.program import Program
from einfold.planner.cuda.tiled import Tiled

# A kernel takes about 0.1 s of one core to compile, and the general one adds up 1e11 terms a
# second. So it stands in if that saves waiting for more than a few, until it has added up about
# as many terms as it could have while all cores compiled them.
_MOST_KERNELS_AWAITED = 4
_GENERAL_TERMS_PER_KERNEL = 2 * 10**9
_LAUNCH_BYTES = 16384  # Of host memory, with its source and its arguments.


class CudaRunner:
    """It chooses among a program's loaded variants. Any number of threads may share it."""

    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        self._device = device
        self.nbytes = _LAUNCH_BYTES * len(program.launches)
        self._variants: dict[Variant, LoadedProgram] = {}
        self._has_run = False
        self._unaligned = ALIGNED
        self._general_calls_left = 0
        self._awaited: tuple[list[Source], Compilation] | None = None

    def run(self, operands: Sequence[Array], result: Array, factors: None = None) -> None:
        arrays = (*operands, result)
        addresses = list(map(address_of, arrays))
        # Slices start at all kinds of offsets, and should not each need kernels of their own.
        variant = self._unaligned = self._unaligned.union(
            slot for slot, address in enumerate(addresses) if address % VECTOR_BYTES
        )
        is_first, self._has_run = not (self._has_run or self._variants), True
        with self._device.current():
            stream = self._device.cupy.cuda.get_current_stream()
            if not is_first:
                self._start(stream, addresses, arrays, variant)
                return
            self._general_calls_left = self._affordable_general_calls(variant)
            first: Variant = "general" if self._general_calls_left else variant
            self._loaded(first).start(stream, addresses, arrays)

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> FastPath:
        if is_out:
            return out_fast_path(operands, constants, result, self._start, self._device)
        start: Start = self._start
        if not self._has_run:  # This is `compile`, whose caller expects to wait for the compiler.
            start = self._loaded(ALIGNED).start
        if len(operands) == 2 and not constants:
            return pair_fast_path(operands, result, start, self._device)
        return any_fast_path(operands, constants, result, start, self._device)

    def _start(
        self,
        stream: Any,
        addresses: list[int],
        arrays: Iterable[object],
        variant: Variant = ALIGNED,
    ) -> None:
        if self._general_calls_left and self._general_stands_in(variant):
            variant = "general"
        self._loaded(variant).start(stream, addresses, arrays)

    def _general_stands_in(self, variant: Variant) -> bool:
        """Whether the kernels, which a second call orders, are still not worth waiting for."""
        kernels = self._device.kernels
        if (awaited := self._awaited) is None:
            sources = self._sources(variant)
            awaited = self._awaited = sources, kernels.start(sources)
        calls_left = self._general_calls_left = max(self._general_calls_left - 1, 0)
        if calls_left and not awaited[1].is_done():
            return True
        kernels.get(*awaited)
        self._loaded(variant)
        self._general_calls_left, self._awaited = 0, None
        self._variants.pop("general", None)
        return False

    def _loaded(self, variant: Variant) -> LoadedProgram:
        if (loaded := self._variants.get(variant)) is None:
            launches = bind_program(self._program, variant, self._device)
            loaded = LoadedProgram(self._program, launches, self._device)
            loaded = self._variants.setdefault(variant, loaded)
        return loaded

    def _sources(self, variant: Variant) -> list[Source]:
        return list(filter(None, program_sources(self._program, variant)))

    def _affordable_general_calls(self, variant: Variant) -> int:
        steps = [n.kernel for n in self._program.launches if isinstance(n.kernel, Direct | Tiled)]
        if len(steps) <= _MOST_KERNELS_AWAITED or not all(map(fits_32_bits, steps)):
            return 0
        missing = self._device.kernels.count_uncompiled(self._sources(variant))
        terms = sum(count(step.loops) for step in steps)
        return missing * _GENERAL_TERMS_PER_KERNEL // terms * (missing > _MOST_KERNELS_AWAITED)
