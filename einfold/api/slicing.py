"""The recipe for a call that runs in slices, or reports its progress, or runs on a cluster."""

from collections.abc import Callable, Sequence
from math import inf, prod

import numpy as np

from einfold.api.blueprint import Blueprint
from einfold.api.intake import plan_copy
from einfold.api.recipe import Recipe, require_room, zeros
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, get_backend
from einfold.executor.slices.passes import SlicedExecutable, target_of
from einfold.executor.views import viewer
from einfold.lazy import lazy
from einfold.planner.plan import Plan, SavedOrder, describe
from einfold.planner.slicing.fit import Limits, fit
from einfold.planner.slicing.lower import Slices
from einfold.planner.slicing.sharing import widths_to_share
from einfold.planner.slicing.split import Sliceable, Widths, axes_of
from einfold.planner.windows.order import unsliceable
from einfold.progress import reporting


def sliced_recipe(
    whole: Recipe,
    forms: Sequence[ArrayForm],
    streams: bool,
    stages_result: bool,
    nbytes: int | None,
    unsliced_bytes: int | None,
) -> "SlicedRecipe":
    """Within `nbytes`. `unsliced_bytes` is what `whole` takes, unless it cannot be used anyway."""
    blueprint = whole.blueprint
    options, sizes = blueprint.options, blueprint.network.sizes
    source, views = _sliceable(whole, forms, streams)
    source = source._replace(stages_result=source.stages_result or stages_result)
    is_pinned = isinstance(options.optimize, SavedOrder) and bool(options.optimize.slices)
    start: Widths
    if unsliced_bytes is not None and (nbytes is None or unsliced_bytes <= nbytes):
        is_pinned, start = True, {} if options.executor is None else widths_to_share(source)
    else:
        start = dict(options.optimize.slices) if is_pinned else dict.fromkeys(blueprint.sliced, 1)
    # Steps on constants may have summed a label away, and a saved plan may name any.
    free = {n for tensor in source.problem.operands for n in tensor.strides} - source.whole
    start = {label: min(width, sizes[label]) for label, width in start.items() if label in free}
    limits, target = Limits(nbytes, options.max_size), target_of(blueprint.backend)
    slices = fit(source, start, limits, target, is_pinned, unsliced_bytes or inf)
    return SlicedRecipe(blueprint, slices, views, whole.order, streams)


class SlicedRecipe:
    """Runs a blueprint pass by pass, here or on a cluster."""

    def __init__(
        self,
        blueprint: Blueprint,
        slices: Slices,
        views: Sequence[Callable[[Array], Array] | None],
        order: str,
        streams: bool,
    ) -> None:
        """`views` give the staged operands an axis for each label."""
        self._blueprint, self._slices, self._views, self._order = blueprint, slices, views, order
        self._result_backend = get_backend("numpy") if streams else blueprint.backend

    def describe(self) -> Plan:
        blueprint, slices = self._blueprint, self._slices
        return describe(
            blueprint.network,
            blueprint.tree,
            blueprint.folded + slices.steps,
            slices.peak_bytes,
            blueprint.backend.name,
            slices.widths,
            {step.pairing.result for step in slices.full_pass.steps},
        )

    def shortcut(self) -> None:
        """There is none, but asking loads the kernels."""
        self._contract  # noqa: B018

    def run(self, arrays: Sequence[Array], out: Array | None = None) -> Array:
        """The result as an array: `out`, or else a new one."""
        blueprint, slices, contract = self._blueprint, self._slices, self._contract
        network = blueprint.network
        operands = [view(array) if view else array for view, array in zip(self._views, arrays)]
        operands += [array for _, array in blueprint.constants]
        result = self._new_result() if out is None else out
        plain = np.asarray(result) if isinstance(result, np.ndarray) else result  # Not a subclass.
        count = prod([network.sizes[label] for label in slices.widths])
        with reporting(blueprint.options.progress, "Slices", count) as report:
            contract(operands, viewer(network.output, axes_of(slices.result))(plain), report)
        return result

    def _new_result(self) -> Array:
        network = self._blueprint.network
        if len(set(network.output)) < len(network.output):
            return zeros(self._result_backend, network, network.dtype, self._order)
        itemsize = network.dtype.itemsize
        strides = tuple(self._slices.result.get(label, 1) * itemsize for label in network.output)
        return allocate(self._result_backend, ArrayForm(network.shape, strides, network.dtype))

    @lazy
    def _contract(self) -> Callable[..., None]:
        blueprint, slices = self._blueprint, self._slices
        options, is_local = blueprint.options, self._result_backend is blueprint.backend
        require_room(self._result_backend, blueprint.network, slices.peak_bytes * is_local)
        if options.executor is None:
            return SlicedExecutable(slices, blueprint.backend).run
        from einfold.executor.slices.cluster import ClusterExecutable

        limits = Limits(options.memory_limit, options.max_size)
        return ClusterExecutable(slices, limits, blueprint.remote_backend, options.executor).run


def _sliceable(
    whole: Recipe, forms: Sequence[ArrayForm], streams: bool
) -> tuple[Sliceable, list[Callable[[Array], Array] | None]]:
    blueprint, schedule = whole.blueprint, whole.schedule
    assert schedule
    network, problem = blueprint.network, schedule.problem
    intakes = [
        plan_copy(network, position, form, problem.dtype) if streams or intake.select else intake
        for position, form, intake in zip(blueprint.variables, forms, whole.intakes)
    ]
    tensors = (*(intake.tensor for intake in intakes), *problem.operands[len(intakes) :])
    source = Sliceable(
        problem._replace(operands=tensors, result=schedule.result),
        network.dtype,
        staged=frozenset(intake.tensor.number for intake in intakes if intake.select),
        stages_result=streams or problem.dtype != network.dtype,
        is_layout_free=problem.result is None,
        whole=unsliceable(network),
    )
    return source, [intake.select for intake in intakes]
