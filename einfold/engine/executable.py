"""An ordered network, made ready for the strides and the device of one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einfold.engine.budget import fit_to_memory
from einfold.engine.call import Call, Out, order_of
from einfold.engine.conversion import convert, is_addressable, require_domain
from einfold.engine.normalized import Normalized
from einfold.engine.ordering import Ordered
from einfold.engine.results import Body, Delivery
from einfold.engine.trivial import EmptySum, Rearrangement
from einfold.errors import ShapeError
from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.devices import current, is_cupy, move, moved_form
from einfold.lazy import lazy
from einfold.planner.bind import Shape
from einfold.planner.dtypes import require_cast
from einfold.planner.plan import Plan


class Executable:
    """It brings the operands to its body, which does the arithmetic, and the result back."""

    def __init__(self, ordered: Ordered, call: Call) -> None:
        ordered = ordered._replace(
            result_order=order_of(ordered.options.order, (*call.forms, *ordered.constant_forms))
        )
        self._ordered, self._call = ordered, call
        if call.out is not None:
            _require_fit(ordered, call.out)
        with current(ordered.backend.device):
            self._body = _body(ordered, call)

    def run(self, arrays: Sequence[Array], out: Any = None) -> Any:
        """The result: `out`, a new array, a view of an operand or a NumPy scalar."""
        ordered, body, home = self._ordered, self._body, self._call.home
        with current(ordered.backend.device):
            require_domain(ordered, dict(zip(ordered.variables, arrays)))
            arrays = [move(array, body.device) for array in arrays]
            if body.writes_out:
                return body.run(arrays, out)
            result = move(body.run(arrays, None), home)
            if out is None:
                return result[()] if home is None and not result.ndim else result
            # This goes past whatever a subclass does on assignment.
            (out if is_cupy(out) else np.asarray(out))[...] = convert(result, out.dtype, copy=False)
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
        return body.fast_path(forms, result)

    @property
    def nbytes(self) -> int:
        """About how much host memory it holds."""
        return self._ordered.nbytes + self._body.nbytes


def _body(ordered: Ordered, call: Call) -> Body:
    network, device = ordered.network, ordered.backend.device
    if network.normalizes:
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
    network, (shape, strides, _) = ordered.network, out.form
    repeats = any(length > 1 and not stride for length, stride in zip(shape, strides))
    if out.overlaps or repeats or shape != network.shape or network.writes_diagonal:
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
