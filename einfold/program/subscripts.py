"""An equation in the form that rules rewrite: no ellipsis, no broadcast axis, every size known."""

from collections.abc import Iterable, Sequence
from itertools import count
from string import ascii_letters
from typing import Any, NamedTuple, TypeAlias

from einfold.errors import ShapeError
from einfold.planner.bind import Labels, Network, Shape
from einfold.planner.brackets import Affine
from einfold.planner.parse import Equation


class WindowIndex(NamedTuple):
    """An axis of `length`, indexed by `offset` plus each label times its coefficient. It means the
    same in an operand and in the output, so a transpose only has to move it."""

    terms: tuple[tuple[int, int], ...]
    offset: int
    length: int
    clamps: bool


Axis: TypeAlias = int | WindowIndex
Term: TypeAlias = tuple[Axis, ...]


def labels_of(axes: Iterable[Axis]) -> Labels:
    """The distinct labels, those in windows included."""
    found: dict[int, int] = {}
    for axis in axes:
        found.update(axis.terms if isinstance(axis, WindowIndex) else [(axis, 1)])
    return tuple(found)


def has_window(axes: Iterable[Axis]) -> bool:
    return WindowIndex in map(type, axes)


class Subscripts(NamedTuple):
    terms: tuple[Term, ...]
    output: Term
    sizes: tuple[int, ...]
    """The size of each label."""

    @property
    def axes(self) -> list[Axis]:
        return [axis for term in (*self.terms, self.output) for axis in term]

    def shape_of(self, term: Iterable[Axis]) -> Shape:
        return tuple(n.length if isinstance(n, WindowIndex) else self.sizes[n] for n in term)

    def require_fit(self, shapes: Sequence[Shape]) -> None:
        if sorted(labels_of(self.axes)) != list(range(len(self.sizes))):
            raise ShapeError("the labels must count from 0, and each must have one size")
        if list(shapes) != list(map(self.shape_of, self.terms)):
            raise ShapeError(f"operands of shapes {shapes} do not fit the terms")

    def batched(self, size: int, is_mapped: Sequence[bool]) -> "Subscripts":
        """The subscripts with one more label, which leads the output and each mapped term."""
        batch = (len(self.sizes),)
        terms = tuple(batch * mapped + term for term, mapped in zip(self.terms, is_mapped))
        return Subscripts(terms, batch + self.output, (*self.sizes, size))

    def renumbered(self) -> "Subscripts":
        """The same with labels counted in order of appearance, so that equal equations match."""
        numbers = {label: number for number, label in enumerate(labels_of(self.axes))}

        def rename(axis: Axis) -> Axis:
            if not isinstance(axis, WindowIndex):
                return numbers[axis]
            return axis._replace(terms=tuple((numbers[n], times) for n, times in axis.terms))

        *terms, output = (tuple(map(rename, term)) for term in (*self.terms, self.output))
        return Subscripts(tuple(terms), output, self.shape_of(numbers))

    def spelled(self, given: Sequence[str] = ()) -> tuple[str, dict[str, Any]]:
        """The equation's text, with the options `sizes` and `boundary` if it needs them. A label
        has the name that is `given` for it, unless that is empty."""
        spare = (name for name in map(_name, count()) if name not in given)
        spelling = [
            name or next(spare) for name in (*given, *[""] * (len(self.sizes) - len(given)))
        ]
        held = {axis for term in self.terms for axis in term}
        sizes = {spelling[n]: size for n, size in enumerate(self.sizes) if n not in held}
        boundary = {}
        names: dict[Axis, str | Affine] = {}
        for axis in dict.fromkeys(self.axes):
            if not isinstance(axis, WindowIndex):
                names[axis] = spelling[axis]
                continue
            # A label of size 1 tells apart windows that differ only in length or boundary.
            tag = f"w{len(names)}"
            terms = (*((spelling[n], times) for n, times in axis.terms), (tag, 1))
            names[axis], sizes[tag] = Affine(terms, axis.offset), 1
            if axis.clamps:
                boundary[tag] = "clamp"
            if axis in self.output:
                sizes[str(names[axis])] = axis.length
        *inputs, output = (tuple(map(names.get, term)) for term in (*self.terms, self.output))
        options = {"sizes": sizes, "boundary": boundary}
        return str(Equation(tuple(inputs), output)), {k: v for k, v in options.items() if v}


def _name(label: int) -> str:
    return ascii_letters[label] if label < len(ascii_letters) else f"n{label}"


def subscripts_of(network: Network) -> Subscripts:
    """A network's subscripts, in its own labels. The terms leave out the axes that broadcast."""
    sizes = network.sizes
    windows = {
        w.axis: WindowIndex(w.terms, w.offset, sizes[w.axis], w.clamps) for w in network.windows
    }

    def term(labels: Sequence[int], shape: Shape) -> Term:
        return tuple(windows.get(n, n) for n, length in zip(labels, shape) if length == sizes[n])

    terms = tuple(term(operand.axes, operand.shape) for operand in network.operands)
    return Subscripts(terms, term(network.output, network.shape), sizes)
