"""Whether a call runs whole or in slices."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf, prod
from typing import TYPE_CHECKING

from einfold.api.recipe import Recipe
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import ArrayForm
from einfold.executor.room import budget
from einfold.planner.plan import SavedOrder

if TYPE_CHECKING:
    from einfold.api.slicing import SlicedRecipe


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
    if whole.schedule is None:
        return whole
    blueprint = whole.blueprint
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
                return _within(room, whole, needed, forms, streams)
    return _within(options.memory_limit, whole, needed, forms, streams)


def _within(
    nbytes: int | None,
    whole: Recipe,
    needed: int,
    forms: Sequence[ArrayForm],
    streams: bool,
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
    is_enough = unsliced_bytes is not None and unsliced_bytes <= (nbytes or inf)
    if is_enough and not options.is_watched:
        return whole
    from einfold.api.slicing import sliced_recipe

    return sliced_recipe(whole, forms, streams, nbytes, unsliced_bytes)


def _stored_bytes(form: ArrayForm) -> int:
    lengths = [length for length, stride in zip(form.shape, form.strides) if stride]
    return prod(lengths) * form.dtype.itemsize
