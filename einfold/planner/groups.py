"""Split axes. A group, such as `(hd)`, is one axis of an array that holds several labels, slowest
first. This module goes between an array's shape and the shape with an axis for each label.

Direct calls run it compiled, apart from the messages. A term here has a name for every label, and
its `counts` say how many of them each axis of the array holds.
"""

from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import TypeVar

from einfold.errors import ShapeError
from einfold.planner.parse import Groups, spell

Name = TypeVar("Name", bound=Hashable)
# The later stages of inference. The first uses only the axes whose length is not 1.
_WHOLE_ONES, _SPLIT_ONES = 1, 2


def split_rank(groups: Groups, rank: int) -> int:
    """How many labels an array of `rank` axes holds."""
    return rank + sum([stop - start - 1 for start, stop in groups])


def labels_per_axis(term: Sequence[Name], ellipsis: Name, groups: Groups, labels: int) -> list[int]:
    """The counts for a term as it was written, whose `ellipsis` brings it to so many `labels`."""
    place = term.index(ellipsis) if ellipsis in term else len(term)
    more, done = labels - len(term), 0
    counts: list[int] = []
    for start, stop in groups:
        counts.extend([1] * (start + (more if start > place else 0) - done))
        counts.append(stop - start + (more if start <= place < stop else 0))
        done = stop + (more if stop > place else 0)
    return counts + [1] * (labels - done)


def by_axis(items: Sequence[Name], counts: Sequence[int]) -> list[Sequence[Name]]:
    """From an item for each label to those of each axis."""
    axes: list[Sequence[Name]] = []
    done = 0
    for count in counts:
        axes.append(items[done : done + count])
        done += count
    return axes


def merge_shape(split: Sequence[int], counts: Sequence[int]) -> tuple[int, ...]:
    return tuple([prod(lengths) for lengths in by_axis(split, counts)])


def split_strides(strides: Sequence[int], counts: Sequence[int], split: Sequence[int]) -> list[int]:
    """From a stride for each axis to one for each label. `split` has the labels' lengths."""
    return [
        stride * prod(lengths[at + 1 :])
        for stride, lengths in zip(strides, by_axis(split, counts))
        for at in range(len(lengths))
    ]


def infer_sizes(
    terms: Sequence[Sequence[Name]],
    counts: Sequence[Sequence[int]],
    shapes: Sequence[Sequence[int]],
    sizes: dict[Name, int],
) -> None:
    """Add to `sizes` what follows from the operands' shapes. Axes of length 1 are asked last,
    because they may turn out to broadcast."""
    split: list[tuple[int, Sequence[Name], int]] = []
    holders: dict[Name, list[int]] = {}
    ones: list[Name] = []
    for position, shape in enumerate(shapes):
        for names, length in zip(by_axis(terms[position], counts[position]), shape):
            if len(names) != 1:
                for name in names:
                    if name not in holders:
                        holders[name] = []
                    holders[name].append(len(split))
                split.append((position, names, length))
            elif length == 1:
                ones.append(names[0])
            else:
                sizes[names[0]] = sizes.get(names[0], length)
    for stage in range(_SPLIT_ONES + 1):
        if stage == _WHOLE_ONES:
            for name in ones:
                sizes[name] = sizes.get(name, 1)
        ready = list(range(len(split)))
        for number in ready:
            position, names, length = split[number]
            unknown = [name for name in names if name not in sizes]
            if not unknown or any(name != unknown[0] for name in unknown):
                continue
            product = prod([sizes.get(name, 1) for name in names])
            if (length == 1 and stage != _SPLIT_ONES) or product == length == 0:
                continue
            if product == 0 or length % product:
                raise _misfit(position, names, length, f"which does not divide by {product}", sizes)
            size = _root(length // product, len(unknown))
            if prod([size] * len(unknown)) * product != length:
                raise _misfit(
                    position, names, length, f"which no size of {spell(unknown[:1])} gives", sizes
                )
            sizes[unknown[0]] = size
            ready.extend(holders[unknown[0]])


def split_shape(
    term: Sequence[Name],
    counts: Sequence[int],
    shape: Sequence[int],
    sizes: Mapping[Name, int],
    position: int,
) -> tuple[int, ...]:
    """The shape of the operand at `position`, with an axis for each label."""
    split: list[int] = []
    for names, length in zip(by_axis(term, counts), shape):
        if len(names) == 1:
            split.append(length)
            continue
        if any(name not in sizes for name in names):
            raise _undetermined(position, names, length, sizes)
        lengths = [1 if length == 1 else sizes[name] for name in names]  # It may broadcast.
        if prod(lengths) != length:
            raise _misfit(position, names, length, f"not {prod(lengths)}", sizes)
        split.extend(lengths)
    return tuple(split)


def _root(number: int, degree: int) -> int:
    """It rounds down."""
    if degree == 1:
        return number
    root = 0
    for bit in range(number.bit_length() // degree, -1, -1):
        if prod([root | 1 << bit] * degree) <= number:
            root |= 1 << bit
    return root


def _misfit(
    position: int, names: Sequence[Name], length: int, cause: str, sizes: Mapping[Name, int]
) -> ShapeError:
    known = [name for name in dict.fromkeys(names) if name in sizes]
    facts = " and ".join(f"label {str(name)!r} has size {sizes[name]}" for name in known)
    return ShapeError(
        f"axis ({spell(names)}) of operand {position} has length {length}, "
        f"{cause}{': ' * bool(facts)}{facts}"
    )


def _undetermined(
    position: int, names: Sequence[Name], length: int, sizes: Mapping[Name, int]
) -> ShapeError:
    axis = f"axis ({spell(names)}) of operand {position}"
    unknown = [repr(str(name)) for name in dict.fromkeys(names) if name not in sizes]
    if len(unknown) == 1:
        return ShapeError(f"{axis} is empty whatever size label {unknown[0]} has; give it in sizes")
    return ShapeError(
        f"labels {' and '.join(unknown)} share {axis}, of length {length}, and have no size; "
        "give all but one of them in sizes"
    )
