"""The part of binding that windows need: sizes that no axis fixes, and boundaries."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from einfold.errors import EquationError, OptionError, ShapeError
from einfold.planner.brackets import Affine, BracketError, read_bracket
from einfold.planner.parse import Equation, point_at


class WindowAxis(NamedTuple):
    """The name of an axis under a window. Equal ones line up, as equal labels do."""

    affine: Affine
    length: int | None
    """None in the output."""

    def __str__(self) -> str:
        return str(self.affine).rjust(2, "+")  # A lone digit would read as a label.


def complete_sizes(
    equation: Equation, fixed: Mapping[Hashable, int], given: Mapping[Any, int]
) -> dict[Hashable, int]:
    """The sizes of all names, from those that axes fix and the option `sizes`."""
    read = [name for name in fixed if isinstance(name, WindowAxis)]
    written = [name for name in equation.output if isinstance(name, Affine)]
    indices = [axis.affine for axis in read] + written
    names = [*(name for index in indices for name in index.names), *equation.output]
    names = [name for name in dict.fromkeys(names) if name is not ...]
    sizes = dict(fixed)
    for key, size in given.items():
        name = _meant_by(key, [*names, *fixed])
        if sizes.setdefault(name, size) != size:
            raise ShapeError(f"sizes gives label {key!r} size {size}, but it has {sizes[name]}")

    while inferred := _largest_in_bounds(equation, read, sizes):
        sizes |= inferred
    for axis in read:
        if unknown := [name for name in axis.affine.names if name not in sizes]:
            cause = f"labels {' and '.join(map(repr, unknown))} share a window and have no size"
            raise ShapeError(point_at(equation, axis.affine, f"{cause}; give it in sizes"))
    for name in equation.output:
        for label in name.names if isinstance(name, Affine) else [name] * (name is not ...):
            if label not in sizes:
                cause = f"output label {label!r} is in no operand, nor in sizes"
                raise EquationError(point_at(equation, name, cause))
    for index in written:
        is_empty = any(sizes[name] == 0 for name in index.names)
        holds_all = 0 if is_empty else max(_bounds(index, sizes)[1] + 1, 0)
        sizes[WindowAxis(index, None)] = sizes.get(index.sorted(), holds_all)
    return {name: size for name, size in sizes.items() if not isinstance(name, Affine)}


def clamped(indices: Sequence[Affine], boundary: str | Mapping[Any, str]) -> list[bool]:
    """Whether the option `boundary` clamps each window."""
    if isinstance(boundary, str):
        return [boundary == "clamp"] * len(indices)
    for name in boundary:
        if not any(name in index.names for index in indices):
            raise OptionError(f"boundary names label {name!r}, which is in no window")
    chosen = [{boundary[name] for name in index.names if name in boundary} for index in indices]
    for index, kinds in zip(indices, chosen):
        if len(kinds) > 1:
            raise OptionError(f"boundary gives the labels of [{index}] both 'zero' and 'clamp'")
    return ["clamp" in kinds for kinds in chosen]


def _meant_by(key: Any, names: Sequence[Hashable]) -> Hashable:
    """The label that a key of `sizes` stands for, or the output's window in sorted form."""
    if key in names and not isinstance(key, Affine):
        return key  # type: ignore[no-any-return]
    meant = key
    with suppress(BracketError):
        meant = read_bracket(str(key).removeprefix("[").removesuffix("]"))
    for name in names:
        if isinstance(name, Affine):
            if isinstance(meant, Affine) and meant.sorted() == name.sorted():
                return name.sorted()
        elif not isinstance(name, WindowAxis) and str(name) in (
            key,
            meant,
        ):  # JSON's keys are text.
            return name
    raise OptionError(f"sizes names {key!r}, which is neither a label nor a window of the output")


def _largest_in_bounds(
    equation: Equation, read: Sequence[WindowAxis], sizes: Mapping[Hashable, int]
) -> dict[Hashable, int]:
    """Sizes for the labels that are the only unknown of a window."""
    inferred: dict[Hashable, int] = {}
    for axis in read:
        index, length = axis.affine, sizes[axis]
        unknown = [term for term in index.terms if term[0] not in sizes]
        if len(unknown) != 1:
            continue
        ((name, times),) = unknown
        low, high = _bounds(index, sizes)
        if low < 0 or high >= length or not times:
            cause = (
                f"label {name!r} has no largest size that keeps every read within "
                f"an axis of length {length}; give its size in sizes"
            )
            raise ShapeError(point_at(equation, index, cause))
        size = 1 + (length - 1 - high if times > 0 else low) // abs(times)
        inferred[name] = min(size, inferred.get(name, size))
    return inferred


def _bounds(index: Affine, sizes: Mapping[Hashable, int]) -> tuple[int, int]:
    """The lowest position and the highest, with any label that has no size at 0."""
    steps = [times * max(sizes.get(name, 1) - 1, 0) for name, times in index.terms]
    return (
        index.offset + sum(step for step in steps if step < 0),
        index.offset + sum(step for step in steps if step > 0),
    )
