"""Calls with split axes. Each runs as the same equation without its parentheses, on views of the
operands that have an axis for each label. Splitting an axis never needs a copy. The result is laid
out so that merging its axes needs none either."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from einfold.cache import MIB, cached
from einfold.engine.call import Call, order_of
from einfold.engine.direct import direct_path
from einfold.engine.executable import Executable, require_out_shape
from einfold.engine.ordering import Ordered
from einfold.errors import EinfoldError, ShapeError
from einfold.executor.backend import Array, ArrayForm, FastPath, dense_form
from einfold.lazy import lazy
from einfold.options import DEFAULTS, Options
from einfold.planner.bind import MOST_AXES, Network, Shape, bind, require_split_rank
from einfold.planner.dtypes import DType
from einfold.planner.groups import labels_per_axis
from einfold.planner.layout import keeps_views
from einfold.planner.lowering import contiguous_strides
from einfold.planner.parse import Equation
from einfold.planner.plan import Plan

_Axis = TypeVar("_Axis")
_OPERAND_BYTES = 400
_NUMPY = {np.ndarray}
_form_of = attrgetter("shape", "strides", "dtype")


class SplitExecutable:
    """An `Executable` for the split forms of a call, between the two reshapes."""

    def __init__(self, ordered: Ordered, call: Call) -> None:
        network, options = ordered.network, ordered.options
        equation, self._network, self._call = network.equation, network, call
        self._shapes = [network.operands[at].shape for at in ordered.variables]
        forms = tuple(_split_form(network, at, x) for at, x in zip(ordered.variables, call.forms))
        split = call._replace(forms=forms)
        if call.out is not None:
            self._out = _split_out(network, call.out.form)
            split = split._replace(out=call.out._replace(form=self._out))
        within, self._order = _orders(network, options, (*call.forms, *ordered.constant_forms))
        options = options._replace(order=within)
        if self._order == "F" and call.out is None:
            network = network._replace(output=_fastest_first(equation, network.output))
        originals = {
            at: x.reshape(network.operands[at].shape) for at, x in ordered.originals.items()
        }
        ordered = ordered._replace(network=network, options=options, originals=originals)
        self._plain = Executable(ordered, split)

    def run(self, arrays: Sequence[Array], out: Any = None) -> Any:
        views = [array.reshape(shape) for array, shape in zip(arrays, self._shapes)]
        if out is not None:
            plain = np.asarray(out) if isinstance(out, np.ndarray) else out  # Not a subclass.
            self._plain.run(views, plain.reshape(self._out.shape))
            return out
        network, result = self._network, self._plain.run(views)
        if not network.equation.groups[-1]:
            return result
        if not network.output and network.dtype.kind == "O":  # It came as the object itself.
            result, held = np.empty((), object), result
            result.fill(held)
        return result.reshape(network.merged_shape, order=self._order)

    def load(self) -> None:
        self._plain.load()

    def describe(self) -> Plan:
        plan = self._plain.describe()
        output = {"axes": list(self._network.output), "shape": list(self._network.merged_shape)}
        output = plan._context["output"] | output
        return replace(plan, _context=plan._context | {"output": output})

    @lazy
    def fast_path(self) -> FastPath | None:
        """Kernels need only addresses, so it takes the caller's arrays as they are."""
        network, call = self._network, self._call
        result = call.out.form if call.out else None
        if result is None and network.equation.groups[-1]:
            result = dense_form(network.merged_shape, network.dtype, self._order)
        return self._plain.fast_path_for(call.forms, result)

    @property
    def nbytes(self) -> int:
        return self._plain.nbytes


class _Reshapes(NamedTuple):
    """How a call of certain forms becomes a direct call."""

    path: FastPath
    operands: list[Shape]
    split_result: Shape
    result: Shape
    order: Any
    """In which the result's axes merge."""


class _SplitDirect:
    """`direct_path`, between the two reshapes."""

    def __init__(self, equation: Equation, dtype: DType | None, options: Options) -> None:
        self.equation, self.dtype, self.options = equation, dtype, options
        self.nbytes = equation.nbytes
        self._paths: dict[tuple[str, str], FastPath | None] = {}

    def __call__(self, arrays: tuple[Any, ...], out: Any) -> Any:
        if set(map(type, arrays)) != _NUMPY or not (known := _known(self, *map(_form_of, arrays))):
            return None
        path, shapes, split, merged, order = known
        views = tuple(map(np.ndarray.reshape, arrays, shapes))
        if out is None:
            result = path(views, None)
            is_done = result is None or not self.equation.groups[-1]
            return result if is_done else result.reshape(merged, order=order)
        if type(out) is not np.ndarray or out.shape != merged:
            return None
        return None if path(views, out.reshape(split, order=order)) is None else out

    def reshapes(self, *given: tuple[Any, ...]) -> _Reshapes | None:
        """None leaves the call, and any mistake in it, to the executables."""
        equation, forms = self.equation, tuple(map(ArrayForm._make, given))
        shapes, _, dtypes = zip(*given)
        try:
            network = bind(equation, shapes, dtypes, self.dtype, self.options)
        except EinfoldError:
            return None
        operands, split = [operand.shape for operand in network.operands], network.shape
        if not network.is_plain or len(split) > MOST_AXES:
            return None
        within, order = key = _orders(network, self.options, forms)
        if key not in self._paths:
            self._paths[key] = self.path(within, order)
        if order == "F":
            split = _fastest_first(equation, split)
        path = self._paths[key]
        return path and _Reshapes(path, operands, split, network.merged_shape, order)

    def path(self, within: str, order: str) -> FastPath | None:
        terms, output, groups = self.equation
        if order == "F":
            if any(... in output[start:stop] for start, stop in groups[-1]):
                return None  # No equation reverses the axes of an ellipsis.
            output = _fastest_first(self.equation, output)
        options = self.options._replace(order=within, sizes=DEFAULTS.sizes)
        return direct_path(Equation(terms, output), self.dtype, options)


_known = cached(4 * MIB, lambda _, direct, *forms: direct.nbytes + _OPERAND_BYTES * len(forms))(
    _SplitDirect.reshapes
)


def split_direct_path(equation: Equation, dtype: DType | None, options: Options) -> FastPath | None:
    direct = _SplitDirect(equation, dtype, options)
    return direct if direct.path("C", "C") else None


def _orders(network: Network, options: Options, forms: Sequence[ArrayForm]) -> tuple[str, str]:
    """The option `order` for the split forms, and the order in which the result's axes then merge.
    Both follow from the caller's own forms. A view merges by a copy if its strides need one."""
    order = order_of(options.order, forms)
    merging = "F" if order == "F" else "C"
    if keeps_views(options.order) and _is_view(network):
        return options.order, merging
    return merging if network.equation.groups[-1] else order, merging


def _is_view(network: Network) -> bool:
    first, *others = network.operands
    is_same = not others and network.is_plain and first.dtype == network.dtype
    return is_same and sorted(set(first.axes)) == sorted(network.output)


def _fastest_first(equation: Equation, output: tuple[_Axis, ...]) -> tuple[_Axis, ...]:
    """The output with each group reversed, so that it merges in Fortran's order."""
    axes: list[_Axis] = []
    for count in labels_per_axis(equation.output, equation.groups[-1], len(output)):
        axes += output[len(axes) : len(axes) + count][::-1]
    return tuple(axes)


def _split_form(network: Network, position: int, form: ArrayForm) -> ArrayForm:
    equation, shape = network.equation, network.operands[position].shape
    counts = labels_per_axis(equation.terms[position], equation.groups[position], len(shape))
    return _split(form, counts, shape)


def _split_out(network: Network, form: ArrayForm) -> ArrayForm:
    """An axis of length 1 in the result broadcasts to that of `out`, along its first label."""
    equation, merged = network.equation, network.merged_shape
    require_out_shape(merged, form.shape)
    require_split_rank(len(network.output), "out")
    counts = labels_per_axis(equation.output, equation.groups[-1], len(network.output))
    shape, at = list(network.shape), 0
    for count, length, given in zip(counts, merged, form.shape):
        if given != length and not count:
            raise ShapeError(f"out has shape {form.shape}, but the result has shape {merged}")
        if given != length:
            shape[at] = given
        at += count
    return _split(form, counts, tuple(shape))


def _split(form: ArrayForm, counts: Sequence[int], shape: Shape) -> ArrayForm:
    strides: list[int] = []
    for count, stride in zip(counts, form.strides):
        lengths = shape[len(strides) : len(strides) + count]
        strides += [stride * step for step in contiguous_strides(lengths, "C")]
    return ArrayForm(shape, tuple(strides), form.dtype)
