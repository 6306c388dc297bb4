"""A template whose shapes, dtypes and order are fixed ahead of its calls."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from einfold.cache import MIB, Cache
from einfold.engine.call import Call, form_of, holds_numbers
from einfold.engine.constants import fold
from einfold.engine.factors import scaled_dtype
from einfold.engine.ordering import Ordered, order_network, paired
from einfold.engine.template import AnyExecutable, Template
from einfold.errors import DTypeError, ShapeError
from einfold.executor.backend import Array
from einfold.lazy import lazy
from einfold.options import Options
from einfold.planner.bind import Network, bind, conjugated_operands
from einfold.planner.dtypes import DType, promote
from einfold.planner.order.goal import Order
from einfold.planner.order.graph import graph_of
from einfold.planner.parse import Equation
from einfold.planner.plan import DeferredPlan, Plan

_OWN_CACHE_BYTES = 16 * MIB
_MOST_DESCRIBED = 100  # Operands. Describing more can take longer than a short search does.


class Compiled(Template):
    """Only the operands' strides and their device may differ between its calls. It keeps its own
    executables, so they live as long as it does."""

    _direct = ()  # Its shapes are fixed.

    def __init__(
        self,
        equation: Equation,
        dtype: DType | None,
        options: Options,
        first: Call,
        constants: Mapping[int, Array] = {},
        fits_device: bool = True,
        is_placed: bool = True,
        found: Order | None = None,
    ) -> None:
        """`first` is the call that it expects, without the `constants`, which are by position.
        Unless that `is_placed`, its operands are taken to be on the backend's device. An order
        that was `found` before for the same arguments spares the search."""
        super().__init__(equation, dtype, options)
        forms = list(first.forms)
        for position in sorted(constants):
            forms.insert(position, form_of(constants[position]))
        shapes, dtypes = [form.shape for form in forms], [form.dtype for form in forms]
        network = bind(equation, shapes, dtypes, dtype, options)
        if not first.commutes or not all(map(holds_numbers, constants.values())):
            network = network._replace(commutes=False)
        is_paired = (
            fits_device or bool(constants or first.blocks) or not _is_deferred(network, options)
        )
        ordered = order_network(
            network, options, first.home, frozenset(constants), fits_device, found, is_paired
        )
        if not is_placed and (not fits_device or _could_hold(ordered)):
            ordered = ordered._replace(home=ordered.backend.device)
        self.ordered = fold(ordered, constants)
        self.first, self._home = first._replace(home=ordered.home), ordered.home
        self._executables = Cache(_OWN_CACHE_BYTES)

    @property
    def variables(self) -> Sequence[int]:
        return self.ordered.variables

    @lazy
    def plan(self) -> Plan:
        """The plan for the call that it expects."""
        ordered = self.ordered
        if not ordered.pairings:
            work = graph_of(ordered.network, "flops").multiply_adds(ordered.tree)
            return DeferredPlan(ordered.tree, work, self._paired_plan)
        return self._first_executable.describe()

    def _paired_plan(self) -> Plan:
        self.ordered = paired(self.ordered)
        return self._first_executable.describe()

    def prepare(self) -> None:
        """Do now whatever the call that it expects would have to."""
        self._first_executable.load()
        self._keep(self.first, self._first_executable)

    def order(self, call: Call) -> Ordered:
        require_forms(call.forms, dict(zip(self.ordered.variables, self.first.forms)))
        is_kept = call.commutes or not self.ordered.network.commutes
        ordered = self.ordered if is_kept else self._written
        if call.factor_type is None:
            return ordered
        native = promote([ordered.network.dtype])  # Only a view keeps its operand's byte order.
        dtype = scaled_dtype(native, True, call.factor_type, self.options)
        return ordered._replace(network=ordered.network._replace(dtype=dtype))

    def _with(self, options: Options) -> "Compiled":
        """It shares the order and the constants, whose conjugation must stay as it is."""
        network = self.ordered.network
        dtypes = [operand.dtype for operand in network.operands]
        network = network._replace(conjugated=conjugated_operands(dtypes, network.dtype, options))
        other = Compiled.__new__(Compiled)
        Template.__init__(other, self.equation, self.dtype, options)
        other.ordered = self.ordered._replace(network=network, options=options)
        other.first, other._home = self.first, self._home
        other._executables = Cache(_OWN_CACHE_BYTES)
        return other

    @lazy
    def _written(self) -> Ordered:
        """The order for Python objects that are not numbers."""
        network = self.ordered.network._replace(commutes=False)
        ordered = order_network(network, self.options, None, frozenset(self.ordered.originals))
        folded = fold(ordered, self.ordered.originals)
        return folded._replace(constant_forms=self.ordered.constant_forms)

    def _key(self, call: Call) -> Call:
        """A key that held the template would be a cycle, and keep its memory until a collection."""
        return call

    def _first_calls_on(self, device: int) -> None:
        """It has no such path, because its shapes are fixed."""

    @lazy
    def _first_executable(self) -> AnyExecutable:
        return self._build(self.first)


def _is_deferred(network: Network, options: Options) -> bool:
    """Whether a plan that is only to be read has many steps, and is sure to have no slices."""
    is_limited = options.memory_limit or options.max_size or options.executor
    is_searched = isinstance(options.optimize, str) and network.is_plain and not network.is_empty
    return len(network.operands) > _MOST_DESCRIBED and is_searched and not is_limited


def require_forms(forms: Sequence[Any], expected: Mapping[int, Any]) -> None:
    """Raise unless the shapes and dtypes are those compiled for, which are by position."""
    if len(forms) != len(expected):
        raise ShapeError(f"the contraction takes {len(expected)} operand(s), not {len(forms)}")
    for given, (position, form) in zip(forms, expected.items()):
        if given.shape != form.shape:
            raise ShapeError(
                f"operand {position} has shape {given.shape}, "
                f"but the contraction was compiled for {form.shape}"
            )
        if given.dtype != form.dtype and not np.can_cast(given.dtype, form.dtype, "equiv"):
            raise DTypeError(
                f"operand {position} has dtype {given.dtype}, "
                f"but the contraction was compiled for {form.dtype}"
            )


def _could_hold(ordered: Ordered) -> bool:
    """Whether the backend's device has room for the operands and the result."""
    network = ordered.network
    nbytes = sum(prod(each.shape) * each.dtype.itemsize for each in network.operands)
    return nbytes + prod(network.shape) * network.dtype.itemsize <= ordered.backend.capacity
