"""The bodies of calls with no arithmetic: a view or a copy of one operand, and an empty sum."""

from collections.abc import Sequence

from einfold.engine.call import Call
from einfold.engine.conversion import convert
from einfold.engine.ordering import Ordered
from einfold.engine.results import Body, clear, zeros
from einfold.executor.backend import Array
from einfold.executor.views import viewer
from einfold.planner.layout import keeps_views
from einfold.planner.lowering import Step
from einfold.planner.plan import Plan, describe
from einfold.progress import reporting


class _Trivial(Body):
    _kernel: str

    def __init__(self, ordered: Ordered, call: Call) -> None:
        self._ordered = ordered
        self.device = ordered.backend.device

    def run(self, arrays: Sequence[Array], out: Array | None, factors: Array | None) -> Array:
        if out is not None:
            clear(out, self._ordered.network, factors)
        if self._ordered.options.progress is False:
            return self._result(arrays) if out is None else out
        with reporting(self._ordered.options.progress, "Slices", 1) as report:
            result = self._result(arrays) if out is None else out
            report(1)
        return result

    def describe(self) -> Plan:
        ordered = self._ordered
        steps = tuple(Step(each, self._kernel, each.kept, None) for each in ordered.pairings)
        return describe(ordered.network, ordered.tree, steps, 0, ordered.backend.name)

    def _result(self, arrays: Sequence[Array]) -> Array:
        network = self._ordered.network
        return zeros(self._ordered.backend, network, network.dtype, self._ordered.result_order)


class EmptySum(_Trivial):
    """A label has size 0, so every element of the result is the semiring's zero."""

    _kernel = "none: the sum is empty"

    def __init__(self, ordered: Ordered, call: Call) -> None:
        super().__init__(ordered, call)
        if call.out is not None and call.out.can_take_pieces(ordered.network.shape):
            self.device, self.writes_out = call.home, True


class Rearrangement(_Trivial):
    """The result is the elements of one operand."""

    _kernel = "none: a view or a copy"

    def __init__(self, ordered: Ordered, call: Call) -> None:
        super().__init__(ordered, call)
        network, axes = ordered.network, ordered.network.operands[0].axes
        self._labels = tuple(dict.fromkeys(network.output))
        self._view_of = viewer(axes, self._labels)
        # As in NumPy, a sum over a label makes a copy even if its size is 1.
        self._may_alias = bool(call.forms) and sorted(set(axes)) == sorted(network.output)
        is_view = self._may_alias and call.forms[0].dtype == network.dtype
        is_free = ordered.result_order == "any" or (is_view and keeps_views(ordered.options.order))
        self._order = "K" if is_free else ordered.result_order
        if call.forms and not network.writes_diagonal:
            self.device = call.home

    def _result(self, arrays: Sequence[Array]) -> Array:
        network = self._ordered.network
        view = self._view_of(arrays[0] if arrays else self._ordered.constants[0][1])
        if not network.writes_diagonal:
            return convert(view, network.dtype, order=self._order, copy=not self._may_alias)
        result = super()._result(arrays)
        viewer(network.output, self._labels)(result)[...] = convert(view, network.dtype, copy=False)
        return result
