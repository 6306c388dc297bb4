"""A contraction lowered for the strides of one call, and the work around its executable."""

from collections.abc import Callable, Sequence
from math import prod
from weakref import WeakMethod

from einfold.api.blueprint import Blueprint
from einfold.api.intake import cast_form, convert, plan_intake
from einfold.api.shortcuts import converting_shortcut, host_shortcut, view_shortcut
from einfold.errors import OutOfMemoryError, ShapeError
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, Backend, Executable, Shortcut, WritesQuickly
from einfold.executor.views import viewer
from einfold.lazy import lazy
from einfold.planner.bind import MOST_AXES, Network
from einfold.planner.dtypes import DType
from einfold.planner.lowering import (
    Problem,
    Schedule,
    Step,
    Strides,
    contiguous_strides,
    label_strides,
)
from einfold.planner.plan import Plan, describe
from einfold.planner.render import format_bytes


class Recipe:
    """Runs a blueprint on operands of given forms, which are on the backend's device."""

    def __init__(
        self,
        blueprint: Blueprint,
        forms: Sequence[ArrayForm],
        aligned: Sequence[bool],
        out_strides: tuple[int, ...] | None = None,
    ) -> None:
        """With `out_strides`, `run` is given an array of those strides to write to."""
        self.blueprint = blueprint
        self._forms = forms
        self._out_strides = out_strides
        self._shortcut: Shortcut | None = None
        network, backend = blueprint.network, blueprint.backend
        self._storage = backend.storage_dtype(network.dtype)
        self.order = blueprint.options.order
        if self.order == "A":
            self.order = "F" if all(map(_is_fortran, forms)) else "C"
        self._writes_diagonal = len(set(network.output)) < len(network.output)
        self.intakes = []
        self.schedule: Schedule | None = None
        if network.is_empty or blueprint.rearranges:
            return
        self.intakes = [
            plan_intake(network, position, form, is_aligned, backend)
            for position, form, is_aligned in zip(blueprint.variables, forms, aligned)
        ]
        tensors = [intake.tensor for intake in self.intakes]
        tensors += [tensor for tensor, _ in blueprint.constants]
        problem = Problem(
            network.sizes,
            tuple(tensors),
            blueprint.pairings,
            self._storage,
            self._required_strides(out_strides),
            blueprint.options.precision,
            network.semiring,
        )
        self.schedule = backend.lower(problem)

    def describe(self) -> Plan:
        blueprint = self.blueprint
        if self.schedule:
            steps = self.schedule.steps
        else:
            kernel = "none: a view or a copy" if blueprint.rearranges else "none: the sum is empty"
            steps = tuple(
                Step(pairing, kernel, pairing.kept, None) for pairing in blueprint.pairings
            )
        return describe(
            blueprint.network,
            blueprint.tree,
            blueprint.folded + steps,
            self.peak_bytes,
            blueprint.backend.name,
        )

    def shortcut(self) -> Shortcut | None:
        """The quick way through a call. With `out_strides` it takes `out` after the operands.
        Asking before any call loads the kernels."""
        self._shortcut = self._shortcut or self._new_shortcut()
        return self._shortcut

    def _new_shortcut(self) -> Shortcut | None:
        blueprint, network = self.blueprint, self.blueprint.network
        executable = self._executable if self.schedule else None
        if not self._forms and blueprint.home != blueprint.backend.device:
            return None  # With no operand to decline, it would leave the result where it was made.
        if executable is None or self._storage != network.dtype or self._writes_diagonal:
            return self._host_shortcut()
        constants = [array for _, array in blueprint.constants]
        if any(intake.select is not None for intake in self.intakes):
            return self._converting_shortcut(executable, constants) or self._host_shortcut()
        if self._out_strides is None:
            own = executable.shortcut(self._forms, constants, self._result_form)
            return own if network.is_plain else own or self._host_shortcut()
        if isinstance(executable, WritesQuickly):
            out = ArrayForm(network.shape, self._out_strides, network.dtype)
            return executable.shortcut_into(self._forms, constants, out)
        return None

    def _host_shortcut(self) -> Shortcut | None:
        blueprint, network = self.blueprint, self.blueprint.network
        # An object result may be None, which is how a shortcut declines.
        if (
            blueprint.backend.device is not None
            or network.dtype.kind == "O"
            or self._out_strides is not None
        ):
            return None
        is_view = blueprint.rearranges and self._may_alias and not self._writes_diagonal
        if (
            is_view
            and network.output
            and (self.order, self._forms[0].dtype) == ("K", network.dtype)
        ):
            return view_shortcut(self._forms[0], self._viewer)
        return host_shortcut(self._forms, WeakMethod(self.run))

    def _converting_shortcut(
        self, executable: Executable, constants: list[Array]
    ) -> Shortcut | None:
        """The executable's own shortcut, if a plain `astype` makes each copy that it needs."""
        network = self.blueprint.network
        if self.blueprint.backend.device is not None or self._out_strides is not None:
            return None
        forms, cast = list(self._forms), {}
        for at, (position, intake) in enumerate(zip(self.blueprint.variables, self.intakes)):
            if intake.select is not None:
                form = cast_form(self._forms[at], network.operands[position].axes, intake)
                if form is None:
                    return None
                cast[at], forms[at] = forms[at], form
        shortcut = executable.shortcut(forms, constants, self._result_form)
        return shortcut and converting_shortcut(shortcut, cast, network.dtype, len(forms))

    def run(self, arrays: Sequence[Array], out: Array | None = None) -> Array:
        """The result as an array: `out`, a view of an operand, or else a new one."""
        network = self.blueprint.network
        if self.blueprint.rearranges:
            return self._rearrange(arrays)
        if self.schedule is None:
            return self._zeros(network.dtype)
        executable = self._executable
        operands = [intake.apply(array) for intake, array in zip(self.intakes, arrays)]
        operands += [array for _, array in self.blueprint.constants]
        if out is not None:
            result = out
        elif self._writes_diagonal:
            result = self._zeros(self._storage)
        else:
            result = allocate(self.blueprint.backend, self._result_form)
        executable.run(operands, result)
        return result if self._storage == network.dtype else convert(result, network.dtype)

    def _rearrange(self, arrays: Sequence[Array]) -> Array:
        network = self.blueprint.network
        view = self._viewer(arrays[0] if arrays else self.blueprint.constants[0][1])
        if not self._writes_diagonal:
            return convert(view, network.dtype, order=self.order, copy=not self._may_alias)
        result = self._zeros(network.dtype)
        viewer(network.output, tuple(dict.fromkeys(network.output)))(result)[...] = convert(
            view, network.dtype, copy=False
        )
        return result

    @lazy
    def _viewer(self) -> Callable[[Array], Array]:
        network = self.blueprint.network
        return viewer(network.operands[0].axes, tuple(dict.fromkeys(network.output)))

    @lazy
    def _may_alias(self) -> bool:
        """Whether the operand is the caller's, and no label of it is summed, even one of size 1."""
        network = self.blueprint.network
        return bool(self._forms) and sorted(set(network.operands[0].axes)) == sorted(network.output)

    def _required_strides(self, out_strides: tuple[int, ...] | None) -> Strides | None:
        network = self.blueprint.network
        if out_strides is not None:
            strides = [stride // self._storage.itemsize for stride in out_strides]
        elif self.order != "K" or self._writes_diagonal:
            strides = contiguous_strides(network.shape, self.order)
        else:
            return None
        return label_strides(network.output, network.shape, strides)

    def _zeros(self, dtype: DType) -> Array:
        return zeros(self.blueprint.backend, self.blueprint.network, dtype, self.order)

    @lazy
    def peak_bytes(self) -> int:
        if self.schedule is None:
            return 0
        network = self.blueprint.network
        unrounded = prod(network.shape) * self._storage.itemsize * (self._storage != network.dtype)
        return self.schedule.peak_bytes + unrounded + sum(i.copied_bytes for i in self.intakes)

    @lazy
    def _result_form(self) -> ArrayForm:
        assert self.schedule
        network, itemsize = self.blueprint.network, self._storage.itemsize
        strides = tuple(self.schedule.result.get(label, 1) * itemsize for label in network.output)
        return ArrayForm(network.shape, strides, self._storage)

    @lazy
    def _executable(self) -> Executable:
        assert self.schedule
        require_room(self.blueprint.backend, self.blueprint.network, self.peak_bytes)
        return self.blueprint.backend.load(self.schedule)


def require_room(backend: Backend, network: Network, working_bytes: int) -> None:
    """Refuse, before any work, a contraction that could never fit the device."""
    if len(network.output) > MOST_AXES:
        raise ShapeError(
            f"the result has {len(network.output)} axes; an array can have {MOST_AXES}"
        )
    result_bytes = prod(network.shape) * network.dtype.itemsize
    if result_bytes + working_bytes > backend.capacity:
        raise OutOfMemoryError(
            f"the result needs {format_bytes(result_bytes)} and the steps "
            f"{format_bytes(working_bytes)}, but the device has {format_bytes(backend.capacity)}"
        )


def zeros(backend: Backend, network: Network, dtype: DType, order: str) -> Array:
    """A result that is filled with the semiring's zero."""
    require_room(backend, network, 0)
    order, zero = "F" if order == "F" else "C", network.semiring.zero
    if zero:
        return backend.arrays.full(network.shape, zero, dtype, order)
    return backend.arrays.zeros(network.shape, dtype, order)


def _is_fortran(form: ArrayForm) -> bool:
    expected = contiguous_strides(form.shape, "F")
    return all(
        length <= 1 or stride == elements * form.dtype.itemsize
        for length, stride, elements in zip(form.shape, form.strides, expected)
    )
