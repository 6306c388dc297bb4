"""A compiled contraction: the callable that `compile` returns and `einsum` caches."""

import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from einfold.api.blueprint import Blueprint
from einfold.api.fitting import fitted
from einfold.api.intake import convert, form_of, is_addressable, is_aligned
from einfold.api.placement import (
    Device,
    as_arrays,
    common_device,
    current,
    device_of,
    is_cupy,
    is_tensor,
    move,
    name_of,
)
from einfold.api.recipe import Recipe
from einfold.api.shortcuts import Shortcuts, with_shortcut
from einfold.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    EinfoldError,
    OptionError,
    OutOfMemoryError,
    ShapeError,
)
from einfold.executor.backend import Array, ArrayForm
from einfold.lazy import lazy
from einfold.planner.dtypes import require_cast
from einfold.planner.plan import Plan

if TYPE_CHECKING:
    from einfold.api.slicing import SlicedRecipe

_LAYOUTS_KEPT = 8  # Per contraction.


class Contraction:
    """An equation planned for fixed shapes and dtypes. Call it with operands of any strides."""

    def __init__(
        self,
        blueprint: Blueprint,
        forms: tuple[ArrayForm, ...],
        aligned: tuple[bool, ...] | None = None,
    ) -> None:
        self._blueprint = blueprint
        self._forms = forms
        self._aligned = aligned or (True,) * len(forms)
        whole = lru_cache(_LAYOUTS_KEPT)(partial(Recipe, blueprint))
        self._recipe_for = lru_cache(_LAYOUTS_KEPT)(partial(fitted, whole))
        self._shortcuts: Shortcuts = ()
        self._shortcuts_into: Shortcuts = ()
        self._given_constants: dict[int, Array] = {}
        """Copies of the constants as they were before folding, if autograd may need them."""

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        """Contract the operands, leaving out those that were given as constants."""
        arrays = operands if out is None else (*operands, out)
        for shortcut in self._shortcuts if out is None else self._shortcuts_into:
            result = shortcut(arrays)
            if result is not None:
                return result
        if "torch" in sys.modules and any(map(is_tensor, arrays)):
            from einfold.api.pytorch.calls import call

            return call(self, operands, out)
        try:
            with current(self._blueprint.backend.device):
                return self._contract(as_arrays(operands), out)
        except MemoryError as error:
            if isinstance(error, EinfoldError):
                raise
            raise OutOfMemoryError(f"out of memory: {error}") from None

    @lazy
    def plan(self) -> Plan:
        """The plan for operands laid out like those it was compiled for."""
        return self._first_recipe().describe()

    @lazy
    def _for_tensors(self) -> Any:
        from einfold.api.pytorch.calls import operation_of

        return operation_of(self)

    def __repr__(self) -> str:
        return f"<einfold.Contraction {self._blueprint.network.equation}>"

    def __deepcopy__(self, memo: object = None) -> "Contraction":
        return self  # Nothing that a caller can see ever changes.

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a Contraction holds machine code and cannot be pickled; "
            "send its plan, and compile again with optimize=plan"
        )

    def _prepare(self) -> None:
        """Do now whatever the first call would have to."""
        self._shortcuts = with_shortcut((), self._first_recipe().shortcut())

    def _first_recipe(self) -> "Recipe | SlicedRecipe":
        uploads = self._blueprint.home is None and self._blueprint.backend.device is not None
        return self._recipe_for(self._forms, self._aligned, None, uploads)

    def _contract(self, arrays: Sequence[Array], out: Any) -> Any:
        blueprint = self._blueprint
        home = self._check_call(arrays, out)
        output = blueprint.network.output
        is_view = blueprint.rearranges and arrays and len(set(output)) == len(output)
        device = home if is_view else blueprint.backend.device
        streams = home is None and device is not None and self._must_stream(arrays)
        if not streams:
            arrays = [move(array, device) for array in arrays]
        in_place = out is not None and home == device and self._can_write_to(out, arrays)
        forms, aligned = tuple(map(form_of, arrays)), tuple(map(is_aligned, arrays))
        if out is not None and not in_place and home == device and blueprint.options.memory_limit:
            is_apart = self._can_deliver_to(out, arrays)
            recipe = self._recipe_for(forms, aligned, None, False, "apart" if is_apart else "tied")
            if is_apart and not isinstance(recipe, Recipe):
                return recipe.run(arrays, out)
            return deliver(recipe.run(arrays), out)
        recipe = self._recipe_for(forms, aligned, out.strides if in_place else None, streams)
        if in_place:
            recipe.run(arrays, out)
            self._shortcuts_into = with_shortcut(self._shortcuts_into, recipe.shortcut())
            return out
        result = move(recipe.run(arrays), home)
        if out is not None:
            return deliver(result, out)
        self._shortcuts = with_shortcut(self._shortcuts, recipe.shortcut())
        return result[()] if home is None and not result.ndim else result

    def _must_stream(self, arrays: Sequence[Array]) -> bool:
        """Whether host operands go to the GPU piece by piece."""
        forms, aligned = tuple(map(form_of, arrays)), tuple(map(is_aligned, arrays))
        return not isinstance(self._recipe_for(forms, aligned, None, True), Recipe)

    def _check_call(self, arrays: Sequence[Array], out: Any) -> Device:
        """Returns where the operands live, which is where the result must."""
        self._check_operands(arrays)
        home = common_device(arrays) if arrays else self._blueprint.home
        if out is not None:
            self._check_out(out, home)
        return home

    def _check_operands(self, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self._forms):
            raise ShapeError(
                f"the contraction takes {len(self._forms)} operand(s), not {len(arrays)}"
            )
        for position, array, form in zip(self._blueprint.variables, arrays, self._forms):
            if array.shape != form.shape:
                raise ShapeError(
                    f"operand {position} has shape {array.shape}, "
                    f"but the contraction was compiled for {form.shape}"
                )
            if array.dtype != form.dtype and not np.can_cast(array.dtype, form.dtype, "equiv"):
                raise DTypeError(
                    f"operand {position} has dtype {array.dtype}, "
                    f"but the contraction was compiled for {form.dtype}"
                )

    def _check_out(self, out: Any, home: Device) -> None:
        network = self._blueprint.network
        require_array(out)
        if device_of(out) != home:
            raise DeviceError(
                f"out is on {name_of(device_of(out))}, but the operands are on {name_of(home)}"
            )
        shape = network.shape
        if out.ndim != len(shape) or any(n not in (1, m) for n, m in zip(shape, out.shape)):
            raise ShapeError(f"out has shape {out.shape}, but the result has shape {shape}")
        if not getattr(out.flags, "writeable", True):
            raise OptionError("out is read-only")
        require_cast(network.dtype, out.dtype, self._blueprint.options.casting, "the result")

    def _can_write_to(self, out: Array, arrays: Sequence[Array]) -> bool:
        """Whether the last step can write straight into `out`."""
        dtype = self._blueprint.network.dtype
        return (
            self._blueprint.backend.storage_dtype(dtype) == dtype
            and is_aligned(out)
            and is_addressable(form_of(out), dtype)
            and self._can_deliver_to(out, arrays)
        )

    def _can_deliver_to(self, out: Array, arrays: Sequence[Array]) -> bool:
        """Whether `out` can take the result piece by piece, while the operands are read."""
        network, backend = self._blueprint.network, self._blueprint.backend
        return (
            not (network.is_empty or self._blueprint.rearranges)
            and len(set(network.output)) == len(network.output)
            and out.shape == network.shape
            and all(stride or length == 1 for stride, length in zip(out.strides, out.shape))
            and not any(backend.arrays.may_share_memory(out, array) for array in arrays)
        )


def deliver(result: Array, out: Any) -> Any:
    """Copy a result to `out`, past whatever a subclass does on assignment."""
    (out if is_cupy(out) else np.asarray(out))[...] = convert(result, out.dtype, copy=False)
    return out


def require_array(out: Any) -> None:
    """Raise unless `out` is something that a result can be written to."""
    if not isinstance(out, np.ndarray) and not is_cupy(out):
        raise ArgumentError(f"out must be an array, not {type(out).__name__}")
