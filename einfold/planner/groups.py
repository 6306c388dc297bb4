"""Split axes. A group, such as `(hd)`, is one axis of an array that holds several labels, slowest
first. This module goes between an array's shape and the shape with an axis for each label."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from math import prod
from typing import Any, NamedTuple

from einfold.errors import ShapeError
from einfold.planner.brackets import Affine
from einfold.planner.parse import Equation, Groups, Term, spell
from einfold.planner.windows import WindowAxis, largest_in_bounds

_Shape = tuple[int, ...]
_Sizes = dict[Hashable, int]


class _SplitAxis(NamedTuple):
    position: int
    """Of its operand."""
    names: Term
    length: int

    def __str__(self) -> str:
        return f"axis ({spell(self.names)}) of operand {self.position}"


def ellipsis_rank_of(term: Term, groups: Groups, shape: _Shape, position: int) -> int:
    """How many axes of the operand at `position` are under its term's ellipsis."""
    has_ellipsis = ... in term
    named = len(term) - has_ellipsis
    for start, stop in groups:
        named -= stop - start - 1
    if len(shape) < named or (len(shape) > named and not has_ellipsis):
        raise ShapeError(
            f"operand {position} has shape {shape}, but its term {spell(term, groups)!r} "
            f"needs {'at least ' * has_ellipsis}{named} {'axis' if named == 1 else 'axes'}"
        )
    return len(shape) - named


def labels_per_axis(term: Term, groups: Groups, split_rank: int) -> list[int]:
    """How many labels each axis of an array holds, if that makes `split_rank` in all."""
    ellipsis, more = (term.index(...), split_rank - len(term)) if ... in term else (len(term), 0)
    counts: list[int] = []
    done = 0
    for written in groups:
        start, stop = (at + more * (at > ellipsis) for at in written)
        counts += [1] * (start - done) + [stop - start]
        done = stop
    return counts + [1] * (split_rank - done)


def merge_shape(equation: Equation, shape: _Shape, position: int = -1) -> _Shape:
    """From a shape with an axis for each label to the one that the equation writes, for the operand
    at `position`, or by default for the result."""
    if not equation.groups:
        return shape
    lengths, term = iter(shape), equation.output if position < 0 else equation.terms[position]
    counts = labels_per_axis(term, equation.groups[position], len(shape))
    return tuple([prod(islice(lengths, count)) for count in counts])


def split_shapes(
    equation: Equation, shapes: Sequence[_Shape], given: Mapping[Hashable, int]
) -> list[_Shape]:
    """The operands' shapes with an axis for each label. `given` is from `sizes_by_name`."""
    sizes: _Sizes = {}
    weak: _Sizes = {}  # The labels of axes of length 1, which may turn out to broadcast.
    windows: list[WindowAxis] = []
    pending: list[_SplitAxis] = []
    operands: list[list[Any]] = []
    for position, (term, groups, shape) in enumerate(zip(equation.terms, equation.groups, shapes)):
        under_ellipsis = ellipsis_rank_of(term, groups, shape, position)
        axes: list[Any] = list(shape)
        stops, axis, at = list(groups[::-1]), 0, 0
        while axis < len(shape):
            if stops and stops[-1][0] == at:
                start, at = stops.pop()
                axes[axis] = split = _SplitAxis(position, term[start:at], int(shape[axis]))
                pending.append(split)
                axis += 1
                continue
            name, at = term[at], at + 1
            if isinstance(name, Affine):
                windows.append(WindowAxis(name, shape[axis]))
            elif name is not ...:
                (weak if shape[axis] == 1 else sizes).setdefault(name, shape[axis])
            axis += under_ellipsis if name is ... else 1
        operands.append(axes)
    sizes |= {name: size for name, size in given.items() if not isinstance(name, Affine)}
    lengths = _divide_all(equation, pending, sizes, weak, windows)
    return [
        tuple(
            [n for axis in axes for n in (lengths[axis] if type(axis) is _SplitAxis else (axis,))]
        )
        for axes in operands
    ]


def _divide_all(
    equation: Equation,
    axes: list[_SplitAxis],
    sizes: _Sizes,
    weak: _Sizes,
    windows: list[WindowAxis],
) -> dict[_SplitAxis, _Shape]:
    """The lengths into which each axis splits. What may broadcast, or only bounds a size, is asked
    last, so that the operands' order makes no difference."""
    lengths: dict[_SplitAxis, _Shape] = {}
    holders: dict[Hashable, list[_SplitAxis]] = {}
    for axis in axes:
        for name in axis.names:
            holders.setdefault(name, []).append(axis)

    def divide(may_broadcast: bool) -> bool:
        """Split the axes that can be, and then those that the new sizes allow."""
        count, ready = len(lengths), list(axes)
        for axis in ready:
            if axis in lengths or (axis.length == 1 and not may_broadcast):
                continue
            unknown = {name for name in axis.names if name not in sizes}
            if (found := _divided(axis, unknown, sizes)) is None:
                continue
            lengths[axis] = found
            for name in unknown:
                if isinstance(name, Affine):  # Its length is this axis's own.
                    windows.append(WindowAxis(name, found[axis.names.index(name)]))
                else:
                    sizes[name] = found[axis.names.index(name)]
                    ready += holders[name]
        return len(lengths) > count

    def learn(more: _Sizes) -> bool:
        count = len(sizes)
        sizes.update(more | sizes)
        return len(sizes) > count

    def by_windows() -> _Sizes:
        needed = {name for axis in axes for name in axis.names if name not in sizes}
        read = [window for window in windows if not needed.isdisjoint(window.affine.names)]
        return largest_in_bounds(equation, read, sizes | {w: w.length or 0 for w in read})

    while axes:
        if not (
            divide(may_broadcast=False)
            or learn(weak)
            or divide(may_broadcast=True)
            or learn(by_windows())
        ):
            raise _undetermined(axes[0], sizes)
        axes = [axis for axis in axes if axis not in lengths]
    return lengths


def _divided(axis: _SplitAxis, unknown: set[Hashable], sizes: _Sizes) -> _Shape | None:
    """The length of each of the axis's labels, or None if the known sizes leave that open."""
    if len(unknown) > 1:
        return None
    known = [name for name in axis.names if name not in unknown]
    product = prod([sizes[name] for name in known])
    if not unknown:
        if axis.length == 1 and known:  # It broadcasts.
            return (1,) * len(known)
        if axis.length != product:
            raise _mismatch(axis, f"not {product}", known, sizes)
        return tuple([sizes[name] for name in known])
    if product == axis.length == 0:
        return None
    if not product or axis.length % product:
        raise _mismatch(axis, f"which does not divide by {product}", known, sizes)
    (name,), repeats = unknown, len(axis.names) - len(known)
    size = _root(axis.length // product, repeats)
    if size**repeats * product != axis.length:
        raise _mismatch(axis, f"which no size of {spell([name])} gives", known, sizes)
    return tuple([sizes.get(name, size) for name in axis.names])


def _root(number: int, degree: int) -> int:
    """It rounds down."""
    if degree == 1:
        return number
    root = 0
    for bit in range(number.bit_length() // degree, -1, -1):
        if (root | 1 << bit) ** degree <= number:
            root |= 1 << bit
    return root


def _mismatch(axis: _SplitAxis, cause: str, known: list[Hashable], sizes: _Sizes) -> ShapeError:
    facts = " and ".join(f"label {name!r} has size {sizes[name]}" for name in dict.fromkeys(known))
    return ShapeError(f"{axis} has length {axis.length}, {cause}{': ' * bool(facts)}{facts}")


def _undetermined(axis: _SplitAxis, sizes: _Sizes) -> ShapeError:
    unknown = [repr(str(name)) for name in dict.fromkeys(axis.names) if name not in sizes]
    if len(unknown) == 1:
        return ShapeError(f"{axis} is empty whatever size label {unknown[0]} has; give it in sizes")
    return ShapeError(
        f"labels {' and '.join(unknown)} share {axis}, of length {axis.length}, and have no size; "
        "give all but one of them in sizes"
    )
