"""An ordered network, made ready for the strides and the device of one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einfold.engine.budget import fit_to_memory
from einfold.engine.call import Call, Out, order_of
from einfold.engine.conversion import convert, is_addressable, require_domain
from einfold.engine.factors import Factors, as_array, is_widened
from einfold.engine.ordering import Ordered
from einfold.engine.results import Body, Delivery, clear
from einfold.engine.trivial import EmptySum, Rearrangement
from einfold.errors import ShapeError
from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.devices import current, move, moved_form
from einfold.executor.sums import combine
from einfold.lazy import lazy, loading
from einfold.planner.bind import Shape
from einfold.planner.dtypes import require_cast
from einfold.planner.plan import Plan


class Executable:
    """It brings the operands to its body, which does the arithmetic, and the result back."""

    def __init__(self, ordered: Ordered, call: Call) -> None:
        order = order_of(ordered.options.order, (*call.forms, *ordered.constant_forms))
        ordered = ordered._replace(
            result_order=order, is_scaled=call.factor_type is not None, uses_disk=call.uses_disk
        )
        self._ordered, self._call = ordered, call
        if call.out is not None:
            _require_fit(ordered, call.out)
        with current(ordered.backend.device):
            self._body = _body(ordered, call)

    def run(self, arrays: Sequence[Array], out: Any = None, factors: Factors | None = None) -> Any:
        """The result: `out`, a new array, a view of an operand or a NumPy scalar."""
        ordered, body, home = self._ordered, self._body, self._call.home
        network = ordered.network

        def as_given(alpha: complex, beta: complex) -> Array | None:
            return factors and as_array((alpha, beta), network.dtype)

        alpha, beta = factors or (1, 0)
        both = as_given(alpha, beta)
        with current(ordered.backend.device):
            require_domain(ordered, dict(zip(ordered.variables, arrays)))
            arrays = [move(array, body.device) for array in arrays]
            if body.writes_out:
                if network.writes_diagonal and not network.is_empty:
                    body.load()  # If that fails, `out` is still as it was.
                    clear(out, network, both)
                    both = as_given(alpha, beta != 0)
                return body.run(arrays, out, both)
            result = move(body.run(arrays, None, as_given(alpha, 0) if beta else both), home)
            if out is None:
                return result[()] if home is None and not result.ndim else result
            # This goes past whatever a subclass does on assignment.
            plain = np.asarray(out) if isinstance(out, np.ndarray) else out
            if beta:
                with np.errstate(all="ignore"):
                    combine(plain, result, as_given(1, beta))
            else:
                plain[...] = convert(result, out.dtype, copy=False)
            return out

    def load(self) -> None:
        """Compile and load its kernels now, rather than in the first run."""
        with current(self._ordered.backend.device):
            self._body.load()

    def describe(self) -> Plan:
        return self._body.describe()

    @lazy
    def fast_path(self) -> FastPath | None:
        """`run` with the check of the operands' forms, in far less time, if the body has that."""
        return self.fast_path_for(self._call.forms, None)

    def fast_path_for(
        self, forms: Sequence[ArrayForm], result: ArrayForm | None
    ) -> FastPath | None:
        """The fast path for operands, and perhaps a result, that lie in memory as its own do, but
        have other forms."""
        body, call = self._body, self._call
        is_direct = body.device == call.home and body.writes_out == (call.out is not None)
        if not is_direct or self._ordered.network.semiring.takes_no_negatives:
            return None
        if (kind := call.factor_type) and all(is_widened(x.dtype, kind) for x in call.forms):
            return None  # It would take narrower factors too, for which the dtype is another.
        return body.fast_path(forms, result)

    @property
    def nbytes(self) -> int:
        """About how much host memory it holds."""
        return self._ordered.nbytes + self._body.nbytes


def _body(ordered: Ordered, call: Call) -> Body:
    network, device = ordered.network, ordered.backend.device
    if network.normalizes:
        with loading():
            from einfold.engine.normalized import Normalized

        return Normalized(ordered, call, Executable)
    if ordered.rearranges:
        return Rearrangement(ordered, call)
    if network.is_empty:
        return EmptySum(ordered, call)
    if call.home == device:
        return fit_to_memory(ordered, call, _delivery(ordered, call.out))
    if call.home is None:  # Host operands that the GPU cannot take whole go there piece by piece.
        body = fit_to_memory(ordered, call, Delivery.FROM_HOST)
        if body.device is None:
            return body
    moved = Call(tuple(map(moved_form, call.forms)), (True,) * len(call.forms), device)
    return fit_to_memory(ordered, moved, Delivery.NEW)


def _delivery(ordered: Ordered, out: Out | None) -> Delivery:
    if out is None:
        return Delivery.NEW
    network = ordered.network
    if not out.can_take_pieces(network.shape):
        return Delivery.AT_THE_END
    is_stored_so = ordered.backend.storage_dtype(network.dtype) == network.dtype
    is_direct = is_stored_so and out.is_aligned and is_addressable(out.form, network.dtype)
    return Delivery.IN_PLACE if is_direct else Delivery.IN_PIECES


def require_out_shape(shape: Shape, given: Shape) -> None:
    if len(given) != len(shape) or any(n not in (1, m) for n, m in zip(shape, given)):
        raise ShapeError(f"out has shape {given}, but the result has shape {shape}")


def _require_fit(ordered: Ordered, out: Out) -> None:
    require_out_shape(ordered.network.shape, out.form.shape)
    require_cast(ordered.network.dtype, out.form.dtype, ordered.options.casting, "the result")
