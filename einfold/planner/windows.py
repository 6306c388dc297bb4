"""Windows as `bind` needs them: their records, the sizes that no axis fixes, and boundaries."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from einfold.errors import EquationError, OptionError, ShapeError
from einfold.planner.brackets import Affine, BracketError, read_bracket
from einfold.planner.parse import Equation, point_at


class Window(NamedTuple):
    """The position along `axis` is `offset`, plus each label's position times its coefficient."""

    axis: int
    """A label of its own, whose size is the stored length."""
    terms: tuple[tuple[int, int], ...]
    """Labels and their coefficients. Those of size 1 are left out."""
    offset: int
    clamps: bool
    """Whether a position outside the axis moves to its edge. If not, the term is left out."""

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(label for label, _ in self.terms)


class Condition(NamedTuple):
    """It holds where `offset`, plus each label's position times its coefficient, is at least 0."""

    terms: tuple[tuple[int, int], ...]
    offset: int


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
    sizes, meanings = dict(fixed), _meanings([*names, *fixed])
    for key, size in given.items():
        name = _meant_by(key, meanings)
        if sizes.get(name) == 1 and name in names:  # Axes of length 1 broadcast.
            sizes[name] = size
        if sizes.setdefault(name, size) != size:
            raise ShapeError(f"sizes gives label {key!r} size {size}, but it has {sizes[name]}")

    given_names = set(sizes)
    while inferred := largest_in_bounds(equation, read, sizes):
        sizes |= inferred
    for axis in read:
        if unknown := [name for name in axis.affine.names if name not in sizes]:
            cause = f"labels {' and '.join(map(repr, unknown))} share a window and have no size"
            raise ShapeError(point_at(equation, axis.affine, f"{cause}; give it in sizes"))
        # Other windows may have given all its labels their sizes.
        for name in axis.affine.names:
            if name not in given_names:
                _require_in_bounds(equation, axis, name, sizes)
    for name in equation.output:
        for label in name.names if isinstance(name, Affine) else [name] * (name is not ...):
            if label not in sizes:
                cause = f"output label {label!r} is in no operand, nor in sizes"
                raise EquationError(point_at(equation, name, cause))
    for index in written:
        is_empty = any(sizes[name] == 0 for name in index.names)
        holds_all = 0 if is_empty else max(index_bounds(index, sizes)[1] + 1, 0)
        sizes[WindowAxis(index, None)] = sizes.get(index.sorted(), holds_all)
    return {name: size for name, size in sizes.items() if not isinstance(name, Affine)}


def sizes_by_name(equation: Equation, given: Mapping[Any, int]) -> dict[Hashable, int]:
    """The option `sizes`, with each key as the equation has it. Windows are in sorted form."""
    names = list(chain(*equation.terms, equation.output))
    names += [label for name in names if isinstance(name, Affine) for label in name.names]
    meanings = _meanings(names)
    return {_meant_by(key, meanings): size for key, size in given.items()}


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


def _meanings(names: Sequence[Hashable]) -> dict[Hashable, Hashable]:
    """What each key of `sizes` can stand for. In JSON a key is text, whatever the label is."""
    labels = [name for name in names if not isinstance(name, Affine | WindowAxis)]
    meanings: dict[Hashable, Hashable] = {str(name): name for name in labels}
    meanings |= {name.sorted(): name.sorted() for name in names if isinstance(name, Affine)}
    return meanings | {name: name for name in labels}


def _meant_by(key: Hashable, meanings: Mapping[Hashable, Hashable]) -> Hashable:
    """The label that a key of `sizes` stands for, or the output's window in sorted form."""
    if key in meanings:
        return meanings[key]
    with suppress(BracketError, KeyError):
        held = read_bracket(str(key).removeprefix("[").removesuffix("]"))
        return meanings[held.sorted() if isinstance(held, Affine) else held]
    raise OptionError(f"sizes names {key!r}, which is neither a label nor a window of the output")


def largest_in_bounds(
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
        _require_in_bounds(equation, axis, name, sizes)
        if not times:
            raise _no_largest(equation, axis, name)
        low, high = index_bounds(index, sizes)
        size = 1 + (length - 1 - high if times > 0 else low) // abs(times)
        inferred[name] = min(size, inferred.get(name, size))
    return inferred


def _require_in_bounds(
    equation: Equation, axis: WindowAxis, name: str, sizes: Mapping[Hashable, int]
) -> None:
    low, high = index_bounds(axis.affine, sizes)
    if low < 0 or high >= sizes[axis]:
        raise _no_largest(equation, axis, name)


def _no_largest(equation: Equation, axis: WindowAxis, name: str) -> ShapeError:
    cause = (
        f"label {name!r} has no largest size that keeps every read within "
        f"an axis of length {axis.length}; give its size in sizes"
    )
    return ShapeError(point_at(equation, axis.affine, cause))


def index_bounds(index: Affine, sizes: Mapping[Hashable, int]) -> tuple[int, int]:
    """The lowest position and the highest, with any label that has no size at 0."""
    steps = [times * max(sizes.get(name, 1) - 1, 0) for name, times in index.terms]
    return (
        index.offset + sum(step for step in steps if step < 0),
        index.offset + sum(step for step in steps if step > 0),
    )
