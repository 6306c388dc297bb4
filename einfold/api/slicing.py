"""Whether a call runs whole or in slices, and the recipe for one that runs in slices."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf, prod

from einfold.api.blueprint import Blueprint
from einfold.api.intake import plan_copy
from einfold.api.recipe import Recipe, require_room, zeros
from einfold.errors import OutOfMemoryError
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, get_backend
from einfold.executor.room import budget
from einfold.executor.slices.passes import SlicedExecutable, target_of
from einfold.executor.views import viewer
from einfold.lazy import lazy
from einfold.planner.lowering import Schedule
from einfold.planner.plan import Plan, SavedOrder, describe
from einfold.planner.slicing.fit import Limits, fit
from einfold.planner.slicing.lower import Slices
from einfold.planner.slicing.sharing import widths_to_share
from einfold.planner.slicing.split import Sliceable, axes_of
from einfold.planner.windows.order import unsliceable
from einfold.progress import reporting


def fitted(
    recipe_for: Callable[..., Recipe],
    forms: Sequence[ArrayForm],
    aligned: Sequence[bool],
    out_strides: tuple[int, ...] | None,
    streams: bool,
) -> "Recipe | SlicedRecipe":
    """The whole recipe if that meets the limits. `streams` says that the operands and the result
    are on the host and the backend is not, so that their copies count as working memory."""
    whole = recipe_for(forms, aligned, out_strides)
    blueprint, schedule = whole.blueprint, whole.schedule
    if schedule is None:
        return whole
    options, network = blueprint.options, blueprint.network
    operand_bytes = sum(map(_stored_bytes, forms))
    result_bytes = prod(network.shape) * network.dtype.itemsize
    needed = whole.peak_bytes + (operand_bytes + result_bytes) * streams
    if blueprint.fits_device:
        present, coming = (0, 0) if streams else (operand_bytes, result_bytes)
        if out_strides is not None:
            present, coming = present + coming, 0
        room = budget(blueprint.backend, needed, present, coming)
        if room is not None and room < (options.memory_limit or inf):
            with suppress(OutOfMemoryError):  # What is free now is no reason to refuse.
                return _within(room, whole, schedule, needed, forms, streams)
    return _within(options.memory_limit, whole, schedule, needed, forms, streams)


def _within(
    nbytes: int | None,
    whole: Recipe,
    schedule: Schedule,
    needed: int,
    forms: Sequence[ArrayForm],
    streams: bool,
) -> "Recipe | SlicedRecipe":
    """`needed` is what the whole recipe takes."""
    blueprint = whole.blueprint
    options, network = blueprint.options, blueprint.network
    saved = options.optimize.slices if isinstance(options.optimize, SavedOrder) else ()
    is_small = options.max_size is None or all(
        prod([network.sizes[label] for label in pairing.kept]) <= options.max_size
        for pairing in blueprint.pairings[:-1]
    )
    runs_whole = is_small and not saved and (nbytes is None or needed <= nbytes)
    if runs_whole and not options.is_watched:
        return whole
    source, views = _sliceable(whole, schedule, forms, streams)
    if runs_whole:
        given = {} if options.executor is None else widths_to_share(source)
    else:
        given = dict(saved) or dict.fromkeys(blueprint.sliced, 1)
    free = {n for tensor in source.problem.operands for n in tensor.strides} - source.whole
    slices = fit(
        source,
        {
            label: min(width, network.sizes[label])
            for label, width in given.items()
            if label in free
        },
        Limits(nbytes, options.max_size),
        target_of(blueprint.backend),
        is_pinned=bool(saved) or runs_whole,
        unsliced_bytes=needed if is_small and not saved else inf,
    )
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
        count = prod([network.sizes[label] for label in slices.widths])
        with reporting(blueprint.options.progress, "Slices", count) as report:
            contract(operands, viewer(network.output, axes_of(slices.result))(result), report)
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
    whole: Recipe, schedule: Schedule, forms: Sequence[ArrayForm], streams: bool
) -> tuple[Sliceable, list[Callable[[Array], Array] | None]]:
    blueprint, problem = whole.blueprint, schedule.problem
    network = blueprint.network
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


def _stored_bytes(form: ArrayForm) -> int:
    lengths = [length for length, stride in zip(form.shape, form.strides) if stride]
    return prod(lengths) * form.dtype.itemsize
