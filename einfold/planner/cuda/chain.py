"""A chain of steps that each multiply a large tensor by a small matrix, and its tiles.

Gates on a state vector, or the sites of a lattice, are such steps. A tile has every label that the
chain sums or brings. The labels that no step touches are *bystanders*. The fastest few of them fill
the tile, so that it moves in whole lines of memory, and the rest tell the tiles apart.
"""

from collections.abc import Mapping, Sequence
from math import inf, isqrt, prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.loops import (
    LEFT,
    LINE_BYTES,
    RESULT,
    SECTOR_BYTES,
    Loop,
    Loops,
    by_stride,
    count,
    cut,
    interleaved,
    merged,
    touched,
)
from einfold.planner.cuda.nest import LoopNest, may_replace
from einfold.planner.cuda.types import Types
from einfold.planner.lowering import Strides

_NEAR_BEST = 1.1  # Among tiles that move about as much, the cost model decides.


class ChainStep(NamedTuple):
    types: Types
    summed: Strides
    made: Strides
    """Both give the small matrix's strides, along the labels that the step sums and brings."""


class Chain(NamedTuple):
    """Steps whose labels have been numbered."""

    sizes: Mapping[int, int]
    left: Strides
    """Those of the first step's large input."""
    steps: tuple[ChainStep, ...]
    result: Strides
    types: Types


def chain_of(nests: Sequence[LoopNest]) -> Chain:
    """Each nest's left input is the dense result of the one before, so a stride names a label. A
    copy is a chain of no steps."""
    sizes: dict[int, int] = {}
    left: dict[int, int] = {}
    steps: list[ChainStep] = []
    labels: dict[int, int] = {}  # By their strides in the latest result.
    for nest in nests:
        summed, made, kept = {}, {}, {}
        for loop in nest.loops:
            label = labels[loop.left] if steps and loop.left else len(sizes)
            sizes[label] = loop.size
            if loop.left and not steps:
                left[label] = loop.left
            if not loop.result:
                summed[label] = loop.right
                continue
            kept[loop.result] = label
            if not loop.left:
                made[label] = loop.right
        steps.append(ChainStep(nest.types, summed, made))
        labels = kept
    result = {label: stride for stride, label in labels.items()}
    # A step that sums nothing may have a simpler semiring, which would not serve the others.
    semiring = max(nests, key=lambda nest: nest.sizes[3]).types.semiring
    types = nests[-1].types._replace(left=nests[0].types.left, semiring=semiring)
    return Chain(sizes, left, tuple(steps) if types.right else (), result, types)


def tilings(chain: Chain, most_elements: int) -> list[tuple[Chain, Loops]]:
    """Choices of the chain on one tile and the loops over the tiles, for tiles this small."""
    sizes, left, result, types = chain.sizes, chain.left, chain.result, chain.types
    bystanders = [label for label in left if label in result]
    loops = tuple(Loop(sizes[label], left[label], 0, result[label]) for label in bystanders)
    touching = chain._replace(
        left={label: stride for label, stride in left.items() if label not in bystanders},
        result={label: stride for label, stride in result.items() if label not in bystanders},
    )
    room = most_elements // max(prod(sizes[n] for n in labels) for labels in stages(touching))
    if not room:
        return []
    orders = [merged(by_stride(loops, side)) for side in (LEFT, RESULT)]
    if orders[0][:1] != orders[1][:1]:  # The tile must then have a run of each tensor.
        orders += [interleaved(loops, RESULT, LEFT, run) for run in (isqrt(room), room // 4)]
    choices = [
        (_with_bystanders(touching, inner), tiles)
        for inner, tiles in (_split(order, room, types) for order in dict.fromkeys(orders))
        if may_replace(inner + tiles, loops, types)
    ]
    costs = [count(tiles) * moved_bytes(tile) for tile, tiles in choices]
    return [choice for choice, cost in zip(choices, costs) if cost <= _NEAR_BEST * min(costs)]


def stages(chain: Chain) -> list[list[int]]:
    """The large tensor's labels before each step, and after the last. Those that will be summed
    last come first, so that neighbours in one step's tile are neighbours in the next one's."""
    ends = {label: at for at, step in enumerate(chain.steps) for label in step.summed}
    found = [sorted(chain.left, key=lambda label: abs(chain.left[label]))]
    for step in chain.steps:
        made = sorted(step.made, key=lambda label: abs(chain.result.get(label, 0)))
        found.append([label for label in found[-1] if label not in step.summed] + made)
    return [sorted(labels, key=lambda label: -ends.get(label, inf)) for labels in found]


def _split(order: Loops, room: int, types: Types) -> tuple[Loops, Loops]:
    """The first bystanders, up to `room` indices, and the rest."""
    for at, loop in enumerate(order):
        if room < 2 or loop.overlap:
            return order[:at], order[at:]
        if loop.size > room:
            size = max(n for n in range(1, room + 1) if loop.size % n == 0)
            if 2 * size <= room and not types.is_scaled:
                size = divide_up(loop.size, divide_up(loop.size, room))
            inner, outer = cut(loop, size)
            return merged((*order[:at], inner)), merged((outer, *order[at + 1 :]))
        room //= loop.size
    return order, ()


def _with_bystanders(chain: Chain, loops: Loops) -> Chain:
    numbered = dict(enumerate(loops, len(chain.sizes)))
    return chain._replace(
        sizes={**chain.sizes, **{label: loop.size for label, loop in numbered.items()}},
        left={**chain.left, **{label: loop.left for label, loop in numbered.items()}},
        result={**chain.result, **{label: loop.result for label, loop in numbered.items()}},
    )


def moved_bytes(tile: Chain) -> float:
    """The bytes of the sectors that a tile touches in the input and the result. Lines that it
    touches only in part count a little more."""
    total = 0.0
    for side, strides in ((LEFT, tile.left), (RESULT, tile.result)):
        box = [(float(tile.sizes[n]), Loop(tile.sizes[n], s, 0, s)) for n, s in strides.items()]
        for unit, share in ((SECTOR_BYTES, 0.75), (LINE_BYTES, 0.25)):
            total += share * unit * touched(box, side, tile.types.itemsize(side), unit)
    return total
