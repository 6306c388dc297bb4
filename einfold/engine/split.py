"""Calls with split axes. Each runs as the same equation without its parentheses, on views of the
operands that have an axis for each label. Splitting an axis never needs a copy. The result is laid
out so that merging its axes needs none either."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from einfold.engine.call import Call, order_of
from einfold.engine.executable import Executable, require_out_shape
from einfold.engine.factors import Factors
from einfold.engine.ordering import Ordered
from einfold.errors import ShapeError
from einfold.executor.backend import Array, ArrayForm, FastPath, dense_form
from einfold.lazy import lazy
from einfold.options import Options
from einfold.planner.bind import Labels, Network, Shape, counts_of, require_split_rank
from einfold.planner.groups import by_axis, split_strides
from einfold.planner.layout import keeps_views
from einfold.planner.parse import Equation
from einfold.planner.plan import Plan


class SplitExecutable:
    """An `Executable` for the split forms of a call, between the two reshapes."""

    def __init__(self, ordered: Ordered, call: Call) -> None:
        network, options = ordered.network, ordered.options
        equation, self._network, self._call = network.equation, network, call
        self._shapes = [network.operands[at].shape for at in ordered.variables]
        forms = tuple(split_form(network, at, x) for at, x in zip(ordered.variables, call.forms))
        split = call._replace(forms=forms)
        if call.out is not None:
            self._out = _split_out(network, call.out.form)
            split = split._replace(out=call.out._replace(form=self._out))
        within, self._order = _orders(
            network, options, (*call.forms, *ordered.constant_forms), call.factor_type is not None
        )
        options = options._replace(order=within)
        if self._order == "F" and call.out is None:
            network = network._replace(output=_fastest_first(equation, network.output))
        originals = {
            at: x.reshape(network.operands[at].shape) for at, x in ordered.originals.items()
        }
        ordered = ordered._replace(network=network, options=options, originals=originals)
        self._plain = Executable(ordered, split)

    def run(self, arrays: Sequence[Array], out: Any = None, factors: Factors | None = None) -> Any:
        views = [array.reshape(shape) for array, shape in zip(arrays, self._shapes)]
        if out is not None:
            plain = np.asarray(out) if isinstance(out, np.ndarray) else out  # Not a subclass.
            self._plain.run(views, plain.reshape(self._out.shape), factors)
            return out
        network, result = self._network, self._plain.run(views, None, factors)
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


def _orders(
    network: Network, options: Options, forms: Sequence[ArrayForm], is_scaled: bool = False
) -> tuple[str, str]:
    """The option `order` for the split forms, and the order in which the result's axes then merge.
    Both follow from the caller's own forms. A view merges by a copy if its strides need one."""
    order = order_of(options.order, forms)
    merging = "F" if order == "F" else "C"
    if keeps_views(options.order) and _is_view(network) and not is_scaled:
        return options.order, merging
    return merging if network.equation.groups[-1] else order, merging


def _is_view(network: Network) -> bool:
    first, *others = network.operands
    is_same = not others and network.is_plain and first.dtype == network.dtype
    return is_same and not network.conjugated and sorted(set(first.axes)) == sorted(network.output)


def _fastest_first(equation: Equation, output: Labels) -> Labels:
    """The output with each group reversed, so that it merges in Fortran's order."""
    axes = by_axis(output, counts_of(equation, -1, len(output)))
    return tuple(label for labels in axes for label in reversed(labels))


def split_form(network: Network, position: int, form: ArrayForm) -> ArrayForm:
    shape = network.operands[position].shape
    return _split(form, counts_of(network.equation, position, len(shape)), shape)


def _split_out(network: Network, form: ArrayForm) -> ArrayForm:
    """An axis of length 1 in the result broadcasts to that of `out`, along its first label."""
    equation, merged = network.equation, network.merged_shape
    require_out_shape(merged, form.shape)
    require_split_rank(len(network.output), "out")
    counts = counts_of(equation, -1, len(network.output))
    shape, at = list(network.shape), 0
    for count, length, given in zip(counts, merged, form.shape):
        if given != length and not count:
            raise ShapeError(f"out has shape {form.shape}, but the result has shape {merged}")
        if given != length:
            shape[at] = given
        at += count
    return _split(form, counts, tuple(shape))


def _split(form: ArrayForm, counts: Sequence[int], shape: Shape) -> ArrayForm:
    return ArrayForm(shape, tuple(split_strides(form.strides, counts, shape)), form.dtype)
