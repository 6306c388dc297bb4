"""Bind: an equation meets shapes and dtypes. Every shape error comes from here or `groups`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from einfold.errors import DTypeError, OptionError, ShapeError
from einfold.options import DEFAULTS, Options, shown
from einfold.planner.brackets import Affine
from einfold.planner.dtypes import DType, result_dtype, working_dtype
from einfold.planner.groups import (
    Name,
    infer_sizes,
    labels_per_axis,
    merge_shape,
    split_rank,
    split_shape,
)
from einfold.planner.parse import Equation, Groups, Term, spell
from einfold.planner.semiring import SEMIRINGS, SUM_PRODUCT, Semiring
from einfold.planner.windows import (
    Window,
    WindowAxis,
    clamped,
    complete_sizes,
    largest_in_bounds,
    sizes_by_name,
)

Shape = tuple[int, ...]
Labels = tuple[int, ...]
"""From here on a label is a number, counted in order of first appearance."""
MOST_AXES = 64  # Of a NumPy array.
_MOST_REACH = 2**60
_OPERAND_BYTES = 400


class EllipsisAxis(NamedTuple):
    """The name of one axis under an ellipsis. Ellipses align at their right ends."""

    from_right: int

    def __str__(self) -> str:
        return f"...{self.from_right}"


class Operand(NamedTuple):
    """One operand of a network."""

    shape: Shape
    """A split axis counts as one axis for each of its labels."""
    dtype: DType
    axes: Labels
    """The label of each axis. A repeat is a diagonal."""
    labels: Labels
    """The distinct labels that vary along it. An axis of length 1 has none, so it broadcasts."""


class Network(NamedTuple):
    """An equation with the size of every label and the dtype of the result."""

    equation: Equation
    names: tuple[Hashable, ...]
    """Each label's name in the equation."""
    sizes: tuple[int, ...]
    """Each label's size."""
    operands: tuple[Operand, ...]
    output: Labels
    """The label of each axis of the result. A repeat writes a diagonal."""
    dtype: DType
    semiring: Semiring = SUM_PRODUCT
    windows: tuple[Window, ...] = ()
    """Each one's axis is a label among the operands' axes, or else among the output's."""
    spread: Labels = ()
    """The labels of the output and of its windows that no operand has."""
    normalizes: bool = False
    commutes: bool = True
    """Whether a term's factors may be multiplied in any order. Python objects may not be."""
    conjugated: tuple[int, ...] = ()
    """The positions of the operands that enter as their complex conjugates, and are not real."""

    @property
    def shape(self) -> Shape:
        """The shape of the result, with an axis for each label of a group."""
        return tuple(self.sizes[label] for label in self.output)

    @property
    def merged_shape(self) -> Shape:
        """The shape that the caller gets, in which a group of the output is one axis."""
        return merge_shape(self.shape, counts_of(self.equation, -1, len(self.output)))

    @property
    def kept(self) -> Labels:
        """The distinct labels that vary along the result."""
        return tuple(label for label in dict.fromkeys(self.output) if self.sizes[label] != 1)

    @property
    def is_plain(self) -> bool:
        """Whether every label is an axis of some operand, and every axis is just its label."""
        return not self.windows and not self.spread

    @property
    def writes_diagonal(self) -> bool:
        """Whether the output repeats a label, and so the result is zero off that diagonal."""
        return len(set(self.output)) < len(self.output)

    @property
    def nbytes(self) -> int:
        """About how much memory it holds."""
        return 2 * self.equation.nbytes + _OPERAND_BYTES * len(self.operands)

    @property
    def is_empty(self) -> bool:
        """Whether a label has size 0, which leaves no terms to sum."""
        return 0 in self.sizes


def bind(
    equation: Equation,
    shapes: Sequence[Shape],
    dtypes: Sequence[DType],
    dtype: DType | None = None,
    options: Options = DEFAULTS,
) -> Network:
    """Give every label a size, and the result a dtype."""
    require_count(equation, len(shapes))
    if equation.groups:
        shapes = _split_shapes(equation, shapes, options)
    terms = [_name_axes(term, shapes[at], at) for at, term in enumerate(equation.terms)]
    numbers, sizes, axes, labels = size_labels(terms, shapes)
    operands = list(map(Operand, shapes, dtypes, axes, labels))
    ellipsis_rank = sum(isinstance(name, EllipsisAxis) for name in numbers)
    written = _name_windows(_expand(equation.output, ellipsis_rank), None)
    has_windows = any(isinstance(name, WindowAxis) for name in numbers)
    has_options = bool(options.sizes) or options.boundary != "zero"
    windows: tuple[Window, ...] = ()
    spread: Labels = ()
    if has_windows or has_options or not all(name in numbers for name in written):
        every = complete_sizes(equation, dict(zip(numbers, sizes)), options.sizes)
        sizes, numbers = list(every.values()), {name: label for label, name in enumerate(every)}
        windows = _windows(numbers, sizes, options)
        spread = _spread(windows, operands, [numbers[name] for name in written], sizes)
    output = tuple(numbers[name] for name in written)
    promoted = result_dtype(dtypes, dtype, options.casting)
    is_view = len(operands) == 1 and sorted(output) == list(range(len(sizes))) and not spread
    conjugated = conjugated_operands(dtypes, promoted, options)
    if dtype is None and is_view and not windows and not conjugated:
        promoted = dtypes[0]  # A view keeps its operand's byte order.
    network = Network(
        equation,
        tuple(numbers),
        tuple(sizes),
        tuple(operands),
        output,
        promoted,
        SEMIRINGS[options.semiring],
        windows,
        spread,
        options.boundary == "normalize",
        conjugated=conjugated,
    )
    _require_arithmetic(network, options)
    return network


def conjugated_operands(dtypes: Sequence[DType], dtype: DType, options: Options) -> tuple[int, ...]:
    """The positions in the option `conjugate` at which it can change a value."""
    for position in options.conjugate:
        if not 0 <= position < len(dtypes):
            raise OptionError(
                f"conjugate has position {shown(position)}, "
                f"but the operands are 0 to {len(dtypes) - 1}"
            )
        if options.semiring != SUM_PRODUCT.name:
            raise OptionError(f"conjugate needs 'sum-product', not {options.semiring!r}")
    return tuple(at for at in options.conjugate if dtypes[at].kind in "cO" and dtype.kind in "cO")


def size_labels(
    terms: Sequence[Sequence[Name]], shapes: Sequence[Shape]
) -> tuple[dict[Name, int], list[int], list[Labels], list[Labels]]:
    """From a name for each axis to each name's label, each label's size, and each operand's `axes`
    and `labels`. A size of 1 gives way to another operand's."""
    numbers: dict[Name, int] = {}
    sizes: list[int] = []
    sized_by: list[int] = []  # The operand that gave each label its size.
    axes: list[Labels] = []
    labels: list[Labels] = []
    for position, (term, shape) in enumerate(zip(terms, shapes)):
        lengths: dict[int, int] = {}
        for name, length in zip(term, shape):
            label = numbers[name] = numbers.get(name, len(sizes))
            if label == len(sizes):
                sizes.append(1)
                sized_by.append(position)
            if lengths.get(label, length) != length:
                raise ShapeError(
                    f"{_describe(name)} takes a diagonal of operand {position}, "
                    f"whose axes have sizes {lengths[label]} and {length}"
                )
            lengths[label] = length
            if sizes[label] == 1:
                sizes[label], sized_by[label] = length, position
            elif length not in (1, sizes[label]):
                raise ShapeError(
                    f"{_describe(name)} has size {sizes[label]} in operand {sized_by[label]} "
                    f"but size {length} in operand {position}"
                )
        axes.append(tuple([numbers[name] for name in term]))
        labels.append(tuple([label for label, length in lengths.items() if length != 1]))
    return numbers, sizes, axes, labels


def _windows(
    numbers: Mapping[Hashable, int], sizes: Sequence[int], options: Options
) -> tuple[Window, ...]:
    axes = [name for name in numbers if isinstance(name, WindowAxis)]
    windows = []
    for axis, clamps in zip(axes, clamped([axis.affine for axis in axes], options.boundary)):
        terms = [(numbers[name], times) for name, times in axis.affine.terms]
        if clamps and axis.length == 0 and all(sizes[label] for label, _ in terms):
            raise ShapeError(f"the axis under [{axis}] is empty, so it has no edge to clamp to")
        varying = tuple(term for term in terms if sizes[term[0]] != 1)
        windows.append(Window(numbers[axis], varying, axis.affine.offset, clamps))
        if sum(abs(times) * sizes[label] for label, times in varying) >= _MOST_REACH:
            raise ShapeError(f"the window [{axis}] reaches past {_MOST_REACH} positions")
    return tuple(windows)


def _spread(
    windows: Sequence[Window], operands: Sequence[Operand], output: Sequence[int], sizes: list[int]
) -> Labels:
    under = {window.axis: window.labels for window in windows}
    axes = {
        n for each in operands for n, length in zip(each.axes, each.shape) if length == sizes[n]
    }
    held = {label for axis in axes for label in under.get(axis, (axis,))}
    wanted = dict.fromkeys(label for axis in output for label in under.get(axis, (axis,)))
    return tuple(label for label in wanted if label not in held)


def _require_arithmetic(network: Network, options: Options) -> None:
    """Raise unless the semiring and the boundary apply to this network."""
    kind, remedy = working_dtype(network.dtype).kind, "; choose one with dtype="
    if network.semiring != SUM_PRODUCT and kind != "f":
        raise DTypeError(
            f"semiring {options.semiring!r} takes real floats, not {network.dtype}{remedy}"
        )
    if options.boundary != "normalize":
        return
    if network.semiring != SUM_PRODUCT:
        raise OptionError(f"boundary 'normalize' needs 'sum-product', not {options.semiring!r}")
    if kind not in "fc":
        raise DTypeError(f"boundary 'normalize' takes floats, not {network.dtype}{remedy}")
    count = sum(any(isinstance(name, Affine) for name in term) for term in network.equation.terms)
    if count != 1:
        raise OptionError(f"boundary 'normalize' needs one operand with windows, not {count}")


def require_count(equation: Equation, count: int) -> None:
    if count != len(equation.terms):
        raise ShapeError(
            f"the equation has {len(equation.terms)} operand(s), but {count} were given"
        )


def require_split_rank(rank: int, owner: str) -> None:
    if rank > MOST_AXES:
        raise ShapeError(f"{owner} splits into {rank} axes; an array can have {MOST_AXES}")


def counts_of(equation: Equation, position: int, labels: int) -> list[int]:
    """How many of so many labels each axis holds, in an operand or at -1 in the output."""
    term = equation.output if position < 0 else equation.terms[position]
    return labels_per_axis(term, ..., equation.groups[position] if equation.groups else (), labels)


def _split_shapes(equation: Equation, shapes: Sequence[Shape], options: Options) -> list[Shape]:
    """The operands' shapes with an axis for each label."""
    terms, counts, shapes = [], [], [tuple(map(int, shape)) for shape in shapes]
    for position, (written, groups, shape) in enumerate(
        zip(equation.terms, equation.groups, shapes)
    ):
        term = _expand(written, _ellipsis_rank(written, groups, shape, position))
        require_split_rank(len(term), f"operand {position}")
        counts.append(own := counts_of(equation, position, len(term)))
        lengths = [n if count == 1 else None for n, count in zip(shape, own) for _ in range(count)]
        terms.append(_name_windows(term, lengths))
    given = sizes_by_name(equation, options.sizes)
    sizes = {name: size for name, size in given.items() if not isinstance(name, Affine)}
    while True:
        infer_sizes(terms, counts, shapes, sizes)
        # A window only bounds its labels, so it is asked about those that nothing else gives.
        unknown = {name for term in terms for name in term if name not in sizes}
        read = {
            name._replace(length=size): size
            for name, size in sizes.items()
            if isinstance(name, WindowAxis) and not unknown.isdisjoint(name.affine.names)
        }
        sizes.update(read.items())
        if not (inferred := largest_in_bounds(equation, list(read), sizes)):
            break
        sizes |= inferred
    return [split_shape(*each, sizes, at) for at, each in enumerate(zip(terms, counts, shapes))]


def _name_axes(term: Term, shape: Shape, position: int) -> Term:
    return _name_windows(_expand(term, _ellipsis_rank(term, (), shape, position)), shape)


def _ellipsis_rank(term: Term, groups: Groups, shape: Shape, position: int) -> int:
    has_ellipsis = ... in term
    named = len(term) - has_ellipsis - (split_rank(groups, 0) if groups else 0)
    if len(shape) < named or (len(shape) > named and not has_ellipsis):
        raise ShapeError(
            f"operand {position} has shape {shape}, but its term {spell(term, groups)!r} "
            f"needs {'at least ' * has_ellipsis}{named} {'axis' if named == 1 else 'axes'}"
        )
    return len(shape) - named


def _name_windows(term: Term, shape: Sequence[int | None] | None) -> Term:
    if Affine not in map(type, term):
        return term
    return tuple(
        WindowAxis(name, shape[at] if shape else None) if isinstance(name, Affine) else name
        for at, name in enumerate(term)
    )


def _expand(term: Term, ellipsis_rank: int) -> Term:
    if ... not in term:
        return term
    at = term.index(...)
    return (*term[:at], *map(EllipsisAxis, range(ellipsis_rank, 0, -1)), *term[at + 1 :])


def _describe(name: Hashable) -> str:
    if isinstance(name, EllipsisAxis):
        return f"axis -{name.from_right} of the ellipsis"
    return f"label {name!r}"
