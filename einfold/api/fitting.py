"""Whether a call runs whole or in slices."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf, prod
from typing import TYPE_CHECKING, Literal

from einfold.api.recipe import Recipe
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array, ArrayForm
from einfold.executor.room import budget
from einfold.planner.plan import SavedOrder
from einfold.progress import reporting

if TYPE_CHECKING:
    from einfold.api.slicing import SlicedRecipe


def fitted(
    recipe_for: Callable[..., Recipe],
    forms: Sequence[ArrayForm],
    aligned: Sequence[bool],
    out_strides: tuple[int, ...] | None,
    streams: bool,
    other_out: Literal["apart", "tied"] | None = None,
) -> "Recipe | SlicedRecipe":
    """The whole recipe if that meets the limits. `streams` says that the operands and the result
    are on the host and the backend is not, so that their copies count as working memory.

    So does the result if it is bound for an `other_out`, which no step can write. One that is apart
    from the operands can take it piece by piece, and one that is tied to them only at the end.
    """
    whole = recipe_for(forms, aligned, out_strides)
    blueprint = whole.blueprint
    options, network = blueprint.options, blueprint.network
    if whole.schedule is None:
        return whole if options.progress is False else _Announced(blueprint, forms, aligned)
    operand_bytes = sum(map(_stored_bytes, forms))
    result_bytes = prod(network.shape) * network.dtype.itemsize
    needed = whole.peak_bytes + (operand_bytes + result_bytes) * streams
    if other_out == "apart":
        return _within(options.memory_limit, whole, needed + result_bytes, forms, streams, True)
    if other_out == "tied" and options.memory_limit:
        with suppress(OutOfMemoryError):
            if options.memory_limit >= result_bytes:
                return _within(options.memory_limit - result_bytes, whole, needed, forms, streams)
        raise OutOfMemoryError(
            f"out overlaps an operand or repeats elements, so the result takes {result_bytes} "
            "bytes beside it, and memory_limit leaves too little for the steps; leave out= off"
        )
    if blueprint.fits_device:
        present, coming = (0, 0) if streams else (operand_bytes, result_bytes)
        if out_strides is not None:
            present, coming = present + coming, 0
        room = budget(blueprint.backend, needed, present, coming)
        if room is not None and room < (options.memory_limit or inf):
            with suppress(OutOfMemoryError):  # What is free now is no reason to refuse.
                return _within(room, whole, needed, forms, streams)
    return _within(options.memory_limit, whole, needed, forms, streams)


def _within(
    nbytes: int | None,
    whole: Recipe,
    needed: int,
    forms: Sequence[ArrayForm],
    streams: bool,
    stages_result: bool = False,
) -> "Recipe | SlicedRecipe":
    """`needed` is what the whole recipe takes."""
    blueprint = whole.blueprint
    options, network = blueprint.options, blueprint.network
    is_saved_sliced = isinstance(options.optimize, SavedOrder) and options.optimize.slices
    is_small = options.max_size is None or all(
        prod([network.sizes[label] for label in pairing.kept]) <= options.max_size
        for pairing in blueprint.pairings[:-1]
    )
    unsliced_bytes = needed if is_small and not is_saved_sliced else None
    is_enough = unsliced_bytes is not None and (nbytes is None or unsliced_bytes <= nbytes)
    if is_enough and not options.is_watched:
        return whole
    from einfold.api.slicing import sliced_recipe

    return sliced_recipe(whole, forms, streams, stages_result, nbytes, unsliced_bytes)


class _Announced(Recipe):
    """A view or an empty sum, which reports its one slice as any other call does."""

    def shortcut(self) -> None:
        return None

    def run(self, arrays: Sequence[Array], out: Array | None = None) -> Array:
        with reporting(self.blueprint.options.progress, "Slices", 1) as report:
            result = super().run(arrays, out)
            report(1)
        return result


def _stored_bytes(form: ArrayForm) -> int:
    lengths = [length for length, stride in zip(form.shape, form.strides) if stride]
    return prod(lengths) * form.dtype.itemsize
