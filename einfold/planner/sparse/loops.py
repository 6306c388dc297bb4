"""A gather as loops and strides. This much is the same on every device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from einfold.planner.arithmetic import size_of
from einfold.planner.bind import Labels
from einfold.planner.lowering import Strides, dense_strides, layout_of

_FEWEST_COLUMNS = 4  # Fewer do not fill a vector.
_USES_WORTH_A_COPY = 4  # Of each element, at which a transposed copy pays for itself.


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In elements: that of each factor, and then the result's, which is 0 in a sum."""

    @property
    def is_summed(self) -> bool:
        return not self.strides[-1]


class Gather(NamedTuple):
    """For every entry, and every position of the loops, `result += value * factors...`."""

    axes: tuple[Loop, ...]
    """The strides by which each of an entry's indices is multiplied."""
    columns: Loop
    """The innermost loop, along which vectors run."""
    outer: tuple[Loop, ...]
    """The other labels that the entries lack, fastest first, with the summed ones before all."""
    is_sampled: bool
    """Whether the result has an element for each entry."""

    @property
    def moves(self) -> tuple[int, ...]:
        """For each factor and the result, a bit for the columns and then for each axis: whether it
        has that label."""
        every = zip(*(loop.strides for loop in (self.columns, *self.axes)))
        return tuple(sum(bool(n) << at for at, n in enumerate(strides)) for strides in every)

    @property
    def is_contiguous(self) -> bool:
        return set(self.columns.strides) <= {0, 1}


def choose_layouts(
    pattern: Labels, count: int, sizes: Sequence[int], tensors: Sequence[Strides]
) -> list[Labels | None]:
    """For each factor and for the result, a layout to copy it to, or None to use it in place.
    The copies make the columns contiguous. `count` is the number of entries."""
    label = _columns(pattern, sizes, tensors)
    if label is None or sizes[label] < _FEWEST_COLUMNS:
        return [None] * len(tensors)
    is_strided = [strides.get(label, 1) != 1 for strides in tensors]
    copied = sum(size_of(each, sizes) for each, strided in zip(tensors, is_strided) if strided)
    terms = count * size_of({n for each in tensors for n in each if n not in pattern}, sizes)
    pays = copied * _USES_WORTH_A_COPY <= terms * sum(is_strided)
    return [
        (*(n for n in layout_of(strides) if n != label), label) if pays and strided else None
        for strides, strided in zip(tensors, is_strided)
    ]


def lower_gather(
    pattern: Labels,
    sizes: Sequence[int],
    tensors: Sequence[Strides],
    layouts: Sequence[Labels | None],
    is_sampled: bool,
) -> Gather:
    """`tensors` are the strides of the factors and of the result, before `layouts` apply."""
    tensors = [
        dense_strides(layout, sizes) if layout else strides
        for strides, layout in zip(tensors, layouts)
    ]
    loops = {
        label: Loop(sizes[label], tuple(strides.get(label, 0) for strides in tensors))
        for label in dict.fromkeys([*pattern, *(n for strides in tensors for n in strides)])
    }
    axes, label = tuple(map(loops.pop, pattern)), _columns(pattern, sizes, tensors)
    columns = Loop(1, (0,) * len(tensors)) if label is None else loops.pop(label)
    outer = []
    for loop in sorted(loops.values(), key=lambda loop: max(map(abs, loop.strides))):
        if loop.strides == tuple(stride * columns.size for stride in columns.strides):
            columns = columns._replace(size=columns.size * loop.size)
        else:
            outer.append(loop)
    return Gather(axes, columns, tuple(sorted(outer, key=lambda x: not x.is_summed)), is_sampled)


def _columns(
    pattern: Labels, sizes: Sequence[int], tensors: Sequence[Mapping[int, int]]
) -> int | None:
    """The label that is long enough for vectors and strided in the fewest tensors."""

    def merit(label: int) -> tuple[bool, int, int]:
        strided = sum(strides.get(label, 1) != 1 for strides in tensors)
        return sizes[label] >= _FEWEST_COLUMNS, -strided, sizes[label]

    return max((n for each in tensors for n in each if n not in pattern), key=merit, default=None)
