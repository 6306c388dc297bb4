"""Planning a call on shapes that have not recurred yet, all in code that can be compiled.

It calls the stages that `einfold.engine` calls, apart from those that pay only when a call recurs:
it merges no steps and arranges no graph. A call that needs anything more gets no plan.
"""

from collections.abc import Sequence
from typing import NamedTuple

from einfold.executor.patterns import bind_terms, expand_terms, pairings_of, read_pattern
from einfold.native.functions import compiled
from einfold.native.words import from_bytes
from einfold.planner.arithmetic import size_of
from einfold.planner.bind import Shape
from einfold.planner.cuda.arguments import general_launch
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.launch_list import ALIGNMENT
from einfold.planner.cuda.loops import RIGHT
from einfold.planner.cuda.route import RouteLaunch
from einfold.planner.cuda.steps import GpuProblem, GpuTensor, Steps
from einfold.planner.cuda.types import NUMBERS, Rounding, Types
from einfold.planner.layout import Strided, result_order
from einfold.planner.lowering import Strides, contiguous_strides, label_strides
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.workspace import Workspace

CUBLAS = -1
"""It stands in the place of a family's member."""

KernelKey = tuple[int, int, int, int, bool, bool]
"""The member, the codes of the inputs' and the result's dtypes, `tf32` and `is_large`."""
FirstLaunch = tuple[KernelKey, int, tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The kernel, its blocks, each buffer's slot and offset, and the `GeneralLaunch`'s header and
loops. For cuBLAS the blocks are its splits, and the loops have a size and three strides each."""
FirstPlan = tuple[Shape, tuple[int, ...], int, float, tuple[FirstLaunch, ...]]
"""The result's shape and strides, the workspace's bytes, the microseconds and the launches."""


class Target(NamedTuple):
    gpu: Gpu
    most_result_bytes: int


@compiled
def first_plan(
    pattern_words: bytes,
    forms: Sequence[tuple[Shape, Shape]],
    code: int,
    rounding: Rounding,
    target: Target,
) -> FirstPlan | None:
    """`forms` are the operands' shapes and strides. They all have the dtype with this `code`."""
    pattern, dtype = read_pattern(from_bytes(pattern_words)), NUMBERS[code]
    itemsize = dtype.itemsize
    if len(forms) != len(pattern.terms):
        return None
    if any(0 in shape or any(n % itemsize for n in strides) for shape, strides in forms):
        return None
    terms = expand_terms(pattern, [len(shape) for shape, _ in forms])
    bound = bind_terms(pattern, terms, [shape for shape, _ in forms]) if terms else None
    if bound is None or bound.rearranges:
        return None
    if size_of(bound.output, bound.sizes) * itemsize > target.most_result_bytes:
        return None

    operands = [
        GpuTensor(n, label_strides(bound.axes[n], shape, [s // itemsize for s in strides]), dtype)
        for n, (shape, strides) in enumerate(forms)
    ]
    given = [Strided(shape, strides, itemsize) for shape, strides in forms]
    order = result_order(pattern.order, given)
    result_strides = contiguous_strides(bound.shape, order)
    required: Strides | None = None
    if order != "any":
        required = label_strides(bound.output, bound.shape, result_strides)
    pairings = pairings_of(pattern, bound)
    most_elements = pattern.most_workspace_bytes // dtype.working.itemsize
    if any(size_of(step.kept, bound.sizes) > most_elements for step in pairings[:-1]):
        return None
    problem = GpuProblem(bound.sizes, operands, pairings, dtype, required, rounding, SUM_PRODUCT)

    steps, places = Steps(problem, target.gpu, False), _Places(len(forms))
    launches: list[FirstLaunch] = []
    microseconds = 0.0
    for pairing in pairings:
        route, added = steps.add(pairing)
        microseconds += route.microseconds
        for launch in added:
            launches.append(_as_numbers(launch, places.of(launch, steps.nbytes), target.gpu))
    if places.workspace.size > pattern.most_workspace_bytes:
        return None
    if order == "any":
        chosen = steps.tensors[pairings[-1].result].strides
        result_strides = [chosen.get(label, 1) for label in bound.output]
    in_bytes = tuple([stride * itemsize for stride in result_strides])
    return bound.shape, in_bytes, places.workspace.size, microseconds, tuple(launches)


class _Places:
    """The slots are the operands', the result's, and then the workspace's."""

    def __init__(self, operands: int) -> None:
        self.workspace = Workspace(ALIGNMENT)
        self._operands = operands
        self._offsets: dict[int, int] = {}

    def of(self, launch: RouteLaunch, nbytes: dict[int, int]) -> tuple[int, ...]:
        """The slot and offset of the next launch's left input, right input, and what it writes."""
        for number in launch.writes:
            if number in nbytes:
                self._offsets[number] = self.workspace.reserve(nbytes[number])
        places: list[int] = []
        for number in (launch.reads[0], launch.reads[-1], *launch.writes):
            if number in nbytes:
                places.extend([self._operands + 1, self._offsets[number]])
            else:
                places.extend([number if number < self._operands else self._operands, 0])
        for number in launch.reads + launch.writes[1:]:
            if number in nbytes:
                self.workspace.release(self._offsets[number])
        return tuple(places)


def _as_numbers(launch: RouteLaunch, places: tuple[int, ...], gpu: Gpu) -> FirstLaunch:
    general, gemm = launch.general, launch.gemm
    if general is not None:
        member, is_large, blocks, header, loops = general_launch(general, gpu)
        return _key(member, general.nest.types, is_large), blocks, places, header, loops
    assert gemm is not None
    fields = tuple([loop[field] for loop in gemm.loops for field in range(4)])
    return _key(CUBLAS, gemm.types, False), gemm.splits, places, (), fields


def _key(member: int, types: Types, is_large: bool) -> KernelKey:
    left, right = types.left.code, types.stored(RIGHT).code
    return member, left, right, types.result.code, types.tf32, is_large
