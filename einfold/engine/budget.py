"""How much working memory a call may take, and so whether it runs whole or in slices."""

from contextlib import suppress
from math import inf, prod

from einfold.cache import MIB
from einfold.engine.call import Call
from einfold.engine.ordering import Ordered
from einfold.engine.results import Body, Delivery
from einfold.engine.whole import Whole
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import ArrayForm
from einfold.executor.free_memory import budget
from einfold.lazy import loading
from einfold.options import Options
from einfold.planner.lowering import axes_of
from einfold.planner.passes.pieces import piece_widths
from einfold.planner.passes.slices.boxes import unsliceable
from einfold.planner.passes.slices.split import Widths
from einfold.planner.plan import SavedOrder

UNOPTIMIZED_BYTES = 16 * MIB
"""NumPy's `optimize=False` takes no working memory. einfold's is sliced to take this much, or as
much as the operands and the result if that is more. Smaller slices would cost speed."""
_VAST_BYTES = 2**50
# Without a limit, about this much of the arrays on disk is in memory at once.
_DISK_BYTES = 256 * MIB


def fit_to_memory(ordered: Ordered, call: Call, delivery: Delivery) -> Body:
    """The call whole, if that meets its limits and the device has the room, or else sliced."""
    options, network = ordered.options, ordered.network
    limit, whole = options.memory_limit, Whole(ordered, call, delivery is Delivery.IN_PLACE)
    operand_bytes = sum(map(_stored_bytes, call.forms))
    result_bytes = prod(network.shape) * network.dtype.itemsize
    needed, present, coming = whole.peak_bytes, operand_bytes, result_bytes
    if delivery is Delivery.FROM_HOST:
        needed, present, coming = needed + present + coming, 0, 0
    elif delivery is Delivery.IN_PLACE:
        present, coming = present + coming, 0
    elif delivery is Delivery.IN_PIECES and limit:
        return _within(limit, whole, needed + result_bytes, delivery)
    elif delivery is Delivery.IN_PIECES and call.out and call.out.blocks:
        needed, coming = needed + result_bytes, 0
    elif delivery is Delivery.AT_THE_END and limit:
        with suppress(OutOfMemoryError):
            if limit >= result_bytes:
                return _within(limit - result_bytes, whole, needed, Delivery.NEW)
        raise OutOfMemoryError(
            f"out overlaps an operand or repeats elements, so the result takes {result_bytes} "
            "bytes beside it, and memory_limit leaves too little for the steps; leave out= off"
        )
    elif delivery is not Delivery.IN_PIECES or not ordered.is_scaled:
        delivery = Delivery.NEW

    present -= sum(_stored_bytes(x) for x, at in zip(call.forms, call.blocks) if at and present)
    from_disk = sum(each.copied_bytes for each, at in zip(whole.inputs, call.blocks) if at)
    from_disk += result_bytes * bool(call.out and call.out.blocks and delivery is not Delivery.NEW)
    wished = [budget(ordered.backend, needed, present, coming) if ordered.fits_device else None]
    usual = _unoptimized_limit(options, whole.peak_bytes, operand_bytes + result_bytes)
    # A plan that is only to be read is not worth slicing if no machine could get through it.
    if usual and len(ordered.pairings) > 1 and (ordered.fits_device or needed < _VAST_BYTES):
        wished.append(usual + needed - whole.peak_bytes)
    if from_disk > _DISK_BYTES and limit is None:
        wished.append(needed - from_disk + _DISK_BYTES)
    for nbytes in sorted(filter(None, wished)):
        with suppress(OutOfMemoryError):  # Only the caller's own limit is a reason to refuse.
            if nbytes < (limit or inf):
                return _within(nbytes, whole, needed, delivery)
    return _within(limit, whole, needed, delivery)


def _unoptimized_limit(options: Options, peak_bytes: int, array_bytes: int) -> int | None:
    """The working memory to which `optimize=False` slices a call that takes `peak_bytes` whole, or
    None if it stays whole. `array_bytes` are those of its operands and its result."""
    limit = max(UNOPTIMIZED_BYTES, array_bytes)
    is_limited = options.optimize is False and options.memory_limit is None
    return limit if is_limited and peak_bytes > limit else None


def _within(nbytes: int | None, whole: Whole, needed: int, delivery: Delivery) -> Body:
    """`needed` is what the call takes if it runs whole."""
    ordered = whole.ordered
    options, network = ordered.options, ordered.network
    is_saved_sliced = isinstance(options.optimize, SavedOrder) and options.optimize.slices
    is_small = options.max_size is None or all(
        prod([network.sizes[label] for label in pairing.kept]) <= options.max_size
        for pairing in ordered.pairings[:-1]
    )
    unsliced_bytes = needed if is_small and not is_saved_sliced else None
    is_enough = unsliced_bytes is not None and (nbytes is None or unsliced_bytes <= nbytes)
    pieces = _pieces(whole, delivery)
    if is_enough and not (options.is_watched or pieces or ordered.is_rescaled or ordered.uses_disk):
        return whole
    with loading():
        from einfold.engine.sliced import slice_to_fit

    return slice_to_fit(whole, delivery, nbytes, unsliced_bytes, pieces)


def _pieces(whole: Whole, delivery: Delivery) -> Widths:
    """The slices that spare a call with factors or conjugates a temporary of its result's size: a
    product that no step can write to its place, or a conjugated copy of a large operand."""
    ordered, network = whole.ordered, whole.ordered.network
    is_buffered = (
        delivery is Delivery.IN_PIECES
        or (delivery is Delivery.FROM_HOST and whole.call.out is not None)
        or ordered.options.executor is not None
        or whole.schedule.problem.dtype != network.dtype
    )
    elements = prod(network.shape)
    copies = [
        each.tensor.strides
        for each in whole.inputs
        if each.conjugates and 2 * each.copied_bytes > elements * network.dtype.itemsize
    ]
    if ordered.is_scaled and is_buffered:
        copies = []
    elif not copies:
        return {}
    fixed = unsliceable(network, ordered.pairings)
    free = [n for n in axes_of(whole.schedule.result) if n not in fixed]
    return piece_widths(
        {n: network.sizes[n] for n in free if all(n in x for x in copies)}, elements
    )


def _stored_bytes(form: ArrayForm) -> int:
    lengths = [length for length, stride in zip(form.shape, form.strides) if stride]
    return prod(lengths) * form.dtype.itemsize
