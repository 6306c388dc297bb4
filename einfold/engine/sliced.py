"""The body of a call that runs in slices, or reports its progress, or runs on a cluster."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import TYPE_CHECKING, cast

import numpy as np

from einfold.engine.call import Out
from einfold.engine.conversion import plan_copy
from einfold.engine.ordering import Ordered
from einfold.engine.results import Body, Delivery, new_form, require_room, zeros
from einfold.engine.whole import Whole
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, FastPath, prepare
from einfold.executor.backends import get_backend
from einfold.executor.free_memory import budget, hand_back
from einfold.executor.rescaling import Exponent, normalize
from einfold.executor.schedules import target_of
from einfold.executor.slices.chunks import STEP_BYTES, SlicedRunner
from einfold.executor.views import viewer
from einfold.lazy import lazy, loading
from einfold.planner.cuda.launch_list import ALIGNMENT
from einfold.planner.lowering import axes_of, label_strides
from einfold.planner.passes.progress import with_checkpoints
from einfold.planner.passes.rescaling import worth_copying
from einfold.planner.passes.slices.boxes import followers, interiors_of, unsliceable
from einfold.planner.passes.slices.fit import copied_whole, fit
from einfold.planner.passes.slices.lower import Slices
from einfold.planner.passes.slices.sharing import shortened, widths_to_share
from einfold.planner.passes.slices.split import Limits, Sliceable, Widths
from einfold.planner.plan import Plan, SavedOrder, describe
from einfold.progress import Resumable, reporting

if TYPE_CHECKING:
    from einfold.executor.slices.cluster import ClusterRunner

_GPU_BYTES = 2**28  # Small operands are copied as if this were the limit, where there is none.


def slice_to_fit(
    whole: Whole, delivery: Delivery, nbytes: int | None, unsliced_bytes: int | None, pieces: Widths
) -> "Sliced":
    """The call within `nbytes`. `unsliced_bytes` is what `whole` takes, if it could be used.
    Then the labels of `pieces` are sliced nevertheless."""
    ordered = whole.ordered
    options, sizes = ordered.options, ordered.network.sizes
    source, views = _sliceable(whole, delivery, nbytes)
    is_pinned = isinstance(options.optimize, SavedOrder) and bool(options.optimize.slices)
    start: Widths
    if unsliced_bytes is not None and (nbytes is None or unsliced_bytes <= nbytes):
        is_pinned, start = True, {} if options.executor is None else widths_to_share(source)
        start = {**start, **pieces}
    else:
        start = dict(options.optimize.slices) if is_pinned else dict.fromkeys(ordered.sliced, 1)
    # Steps on constants may have summed a label away, and a saved plan may name any.
    free = {n for tensor in source.problem.operands for n in tensor.strides}
    free = free.union(followers(source.problem.pairings)) - source.whole
    start = {label: min(width, sizes[label]) for label, width in start.items() if label in free}
    limits = Limits(nbytes, options.max_size, options.time_limit)
    target = target_of(ordered.backend)
    slices = fit(source, start, limits, target, is_pinned, unsliced_bytes or inf)
    if isinstance(options.progress, Resumable):
        backend = ordered.backend.name if options.executor is None else ordered.remote_backend
        if (widths := shortened(source, slices.widths, backend)) != slices.widths:
            slices = fit(source, widths, limits, target, True, unsliced_bytes or inf)
    if options.progress is not False and options.executor is None:
        slices = _reporting(ordered, slices, nbytes)
    return Sliced(ordered, slices, views, delivery, whole.call.out)


def _reporting(ordered: Ordered, slices: Slices, nbytes: int | None) -> Slices:
    """The slices with checkpoints, unless the device lacks the memory that those add."""
    network, backend = ordered.network, ordered.backend
    cut = with_checkpoints(slices, target_of(backend), nbytes)
    result_bytes = prod(network.shape) * network.dtype.itemsize
    takes_more = cut.peak_bytes > slices.peak_bytes
    return slices if takes_more and budget(backend, cut.peak_bytes, coming=result_bytes) else cut


class Sliced(Body):
    """It runs chunk by chunk, here or on a cluster."""

    def __init__(
        self,
        ordered: Ordered,
        slices: Slices,
        views: Sequence[Callable[[Array], Array] | None],
        delivery: Delivery,
        out: Out | None,
    ) -> None:
        """`views` give the buffered operands an axis for each label, if they lack that."""
        self._ordered, self._slices = ordered, slices
        self._views = [(at, view) for at, view in enumerate(views) if view]
        self._result_backend = (
            get_backend("cpu") if delivery is Delivery.FROM_HOST else ordered.backend
        )
        self.device = self._result_backend.device
        self.writes_out = (
            out is not None
            and out.can_take_pieces(ordered.network.shape)
            and delivery is not Delivery.NEW
        )
        self.nbytes = STEP_BYTES * len(slices.steps)

    def describe(self) -> Plan:
        ordered, slices = self._ordered, self._slices
        return describe(
            ordered.network,
            ordered.tree,
            ordered.folded + slices.steps,
            slices.peak_bytes,
            ordered.backend.name,
            slices.widths,
            slices.levels,
        )

    def load(self) -> None:
        prepare(self._runner)

    def run(self, arrays: Sequence[Array], out: Array | None, factors: Array | None) -> Array:
        return self.run_rescaled(arrays, out, factors)[0]

    def run_rescaled(
        self, arrays: Sequence[Array], out: Array | None = None, factors: Array | None = None
    ) -> tuple[Array, Exponent]:
        """The result, and the power of two that it lacks if the problem `is_rescaled`."""
        ordered, slices, runner = self._ordered, self._slices, self._runner
        network = ordered.network
        operands = [*arrays, *(array for _, array in ordered.constants)]
        for at, view in self._views:
            operands[at] = view(operands[at])
        result = self._new_result() if out is None else out
        plain = np.asarray(result) if isinstance(result, np.ndarray) else result  # Not a subclass.
        title = "Multiply-adds" if slices.reported_terms else "Slices"
        progress = ordered.options.progress
        resumable = progress if callable(progress) and isinstance(progress, Resumable) else None
        with reporting(progress, title, slices.total) as report:
            target = viewer(network.output, axes_of(slices.result))(plain)
            heard = None if progress is False else report
            exponent = runner.run(operands, target, heard, factors, resumable)
        if ordered.is_rescaled and slices.widths:
            exponent += normalize(target)
        hand_back(ordered.backend, slices.peak_bytes)
        return result, exponent

    def rescaled_fast_path(self, forms: Sequence[ArrayForm]) -> FastPath | None:
        """From operands to a mantissa and an exponent, if the backend has a path for that."""
        options = self._ordered.options  # On that path the two ways do not share a workspace.
        if options.is_watched or options.memory_limit or self._ordered.network.writes_diagonal:
            return None
        return cast(SlicedRunner, self._runner).rescaled_fast_path(forms, self._result_form)

    def _new_result(self) -> Array:
        network = self._ordered.network
        if network.writes_diagonal:
            return zeros(self._result_backend, network, network.dtype, self._ordered.result_order)
        return allocate(self._result_backend, self._result_form)

    @lazy
    def _result_form(self) -> ArrayForm:
        network = self._ordered.network
        return new_form(network, network.dtype, self._ordered.result_order, self._slices.result)

    @lazy
    def _runner(self) -> "SlicedRunner | ClusterRunner":
        ordered, slices = self._ordered, self._slices
        options, is_local = ordered.options, self._result_backend is ordered.backend
        require_room(self._result_backend, ordered.network, slices.peak_bytes * is_local)
        if options.executor is None:
            return SlicedRunner(slices, ordered.backend)
        with loading():
            from einfold.executor.slices.cluster import ClusterRunner

        limits = Limits(options.memory_limit, options.max_size)
        return ClusterRunner(slices, limits, ordered.remote_backend, options.executor)


def _sliceable(
    whole: Whole, delivery: Delivery, nbytes: int | None
) -> tuple[Sliceable, list[Callable[[Array], Array] | None]]:
    ordered, schedule = whole.ordered, whole.schedule
    streams = delivery is Delivery.FROM_HOST
    network, problem = ordered.network, schedule.problem
    wanted = worth_copying(problem) if ordered.is_rescaled else ()
    if target_of(ordered.backend).rescales(problem) and not streams:
        copied, small = (
            frozenset[int](),
            copied_whole(problem, wanted, nbytes or _GPU_BYTES, ALIGNMENT),
        )
    else:
        copied, small = copied_whole(problem, wanted, nbytes), frozenset()
    inputs = [
        plan_copy(network, position, form, problem.dtype)
        if streams or each.select or position in copied
        else each
        for position, form, each in zip(ordered.variables, whole.call.forms, whole.inputs)
    ]
    given = (x.tensor._replace(is_conjugated=True) if x.conjugates else x.tensor for x in inputs)
    tensors = (*given, *problem.operands[len(inputs) :])
    fixed = unsliceable(network, problem.pairings)
    source = Sliceable(
        problem._replace(operands=tensors, result=schedule.result),
        network.dtype,
        buffered=frozenset(each.tensor.number for each in inputs if each.select),
        buffers_result=streams or delivery is Delivery.IN_PIECES or problem.dtype != network.dtype,
        is_layout_free=problem.result is None,
        whole=fixed,
        interiors=interiors_of(network, fixed),
        grains=_grains(whole),
        is_streamed=streams,
        is_rescaled=ordered.is_rescaled,
        small=small,
    )
    is_view = (axes_of(x.tensor.strides) != network.operands[x.tensor.number].axes for x in inputs)
    return source, [each.select if is_needed else None for each, is_needed in zip(inputs, is_view)]


def _grains(whole: Whole) -> dict[int, dict[int, int]]:
    """`Sliceable.grains`."""
    ordered, call, out = whole.ordered, whole.call, whole.call.out
    arrays = [
        (at, ordered.network.operands[at].axes, form, blocks)
        for at, form, blocks in zip(ordered.variables, call.forms, call.blocks)
    ]
    if out:
        arrays.append((ordered.pairings[-1].result, ordered.network.output, out.form, out.blocks))
    return {
        number: blocks.grains(label_strides(axes, form.shape, form.strides))
        for number, axes, form, blocks in arrays
        if blocks
    }
