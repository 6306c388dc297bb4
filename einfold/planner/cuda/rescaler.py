"""A `Rescaling` as launches between those of a problem's steps."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.launch_list import Launch
from einfold.planner.cuda.loops import Loop
from einfold.planner.cuda.rescale import rescales
from einfold.planner.cuda.route import Task, route_for
from einfold.planner.cuda.steps import GpuTensor
from einfold.planner.cuda.types import Types, number_of
from einfold.planner.lowering import Problem, Rescaling, Strides, Tensor, packed


class Rescaler:
    """An operand that is rescaled leaves its number to its copy, and gets a new one. After the
    operands a run takes one more array, for the largest magnitude that each tensor had."""

    def __init__(self, problem: Problem, rescaling: Rescaling, gpu: Gpu) -> None:
        self._gpu, self._ceiling = gpu, rescaling.ceiling
        self._value, self._last = number_of(problem.dtype), problem.pairings[-1].result
        self._positions = {number: at for at, number in enumerate(rescaling.tensors)}
        self._numbers = count(1 + max(self._last, *(each.number for each in problem.operands)))
        self._originals = {
            each.number: each._replace(number=next(self._numbers))
            for each in problem.operands
            if each.number in self._positions
        }
        self._largest = [next(self._numbers)] if self._positions else []
        self.given = [self._originals.get(x.number, x).number for x in problem.operands]
        """The buffers that a run brings, before the result."""
        self.given += self._largest
        operands = (
            each._replace(strides=packed(each.strides, problem.sizes), dtype=problem.dtype)
            if each.number in self._originals
            else each
            for each in problem.operands
        )
        self.problem = problem._replace(operands=tuple(operands))
        """What the steps see."""

    def launches(
        self, numbers: Iterable[int], tensors: Mapping[int, GpuTensor], nbytes: dict[int, int]
    ) -> Iterator[Launch]:
        """Those that bring these tensors into range, as far as that is wanted and not yet done.
        It adds the sizes of their new buffers to `nbytes`."""
        targets = [number for number in numbers if number in self._positions]
        sources, value = targets.copy(), self._value
        spans = [self._span(tensors[number].strides) * value.itemsize for number in targets]
        for at, number in enumerate(targets):
            if original := self._originals.get(number):
                nbytes[number], strides = spans[at], tensors[number].strides
                if (original.strides, original.dtype) == (strides, self.problem.dtype):
                    sources[at] = original.number
                else:
                    yield self._copy(original, number, strides)
        ceiling = 0 if self._last in targets else self._ceiling
        lengths = [span // value.real_bytes for span in spans]
        positions = list(map(self._positions.pop, targets))
        for kernel, taken in rescales(value.real_bytes, ceiling, lengths, positions):
            scratch = next(self._numbers) if kernel.strip else None
            if scratch is not None:
                nbytes[scratch] = kernel.scratch_bytes
            reads, writes = ([each[at] for at in taken] for each in (sources, targets))
            yield Launch(kernel, tuple(reads), (*writes, *self._largest), scratch)

    def _span(self, strides: Strides) -> int:
        """With the gaps of a result that is a diagonal, which hold zeros."""
        return 1 + sum((self.problem.sizes[n] - 1) * stride for n, stride in strides.items())

    def _copy(self, original: Tensor, number: int, strides: Strides) -> Launch:
        sizes, value = self.problem.sizes, self._value
        loops = [Loop(sizes[n], original.strides[n], 0, to) for n, to in strides.items() if to]
        types = Types(value, number_of(original.dtype), None, value)
        (launch,) = route_for(Task(tuple(loops), types, True, None), self._gpu).launches
        return Launch(launch.kernel, (original.number,), (number,))
