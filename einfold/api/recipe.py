"""A contraction lowered for the strides of one call, and the work around its executable."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np

from einfold.api.blueprint import Blueprint
from einfold.api.intake import plan_intake
from einfold.errors import OutOfMemoryError, ShapeError
from einfold.executor.backend import Array, ArrayForm, Backend, Executable, Shortcut
from einfold.executor.views import view_by_labels
from einfold.planner.bind import Network, Shape
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Schedule, Step, Strides, dense_strides, label_strides
from einfold.planner.plan import Plan, describe
from einfold.planner.render import format_bytes

_MOST_AXES = 64  # NumPy's limit.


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
        self._blueprint = blueprint
        self._forms = forms
        self._shortcut: Shortcut | None = None
        network, backend = blueprint.network, blueprint.backend
        self._storage = backend.storage_dtype(network.dtype)
        self._order = blueprint.options.order
        if self._order == "A":
            self._order = "F" if all(map(_is_fortran, forms)) else "C"
        self._writes_diagonal = len(set(network.output)) < len(network.output)
        self._intakes = []
        self._schedule: Schedule | None = None
        if network.is_empty or blueprint.rearranges:
            return
        self._intakes = [
            plan_intake(network, position, form, is_aligned, self._storage)
            for position, form, is_aligned in zip(blueprint.variables, forms, aligned)
        ]
        tensors = [intake.tensor for intake in self._intakes]
        tensors += [tensor for tensor, _ in blueprint.constants]
        problem = Problem(
            network.sizes,
            tuple(tensors),
            blueprint.pairings,
            self._storage,
            self._required_strides(out_strides),
            blueprint.options.precision,
        )
        self._schedule = backend.lower(problem)

    def describe(self) -> Plan:
        blueprint = self._blueprint
        if self._schedule:
            steps = self._schedule.steps
        else:
            kernel = "view" if blueprint.rearranges else "none: the sum is empty"
            steps = tuple(
                Step(pairing, kernel, pairing.kept, None) for pairing in blueprint.pairings
            )
        return describe(
            blueprint.network,
            blueprint.tree,
            blueprint.folded + steps,
            self._peak_bytes,
            blueprint.backend.name,
        )

    def prepare(self) -> None:
        """Do now whatever the first call would have to."""
        if self._schedule:
            self.shortcut()

    def shortcut(self) -> Shortcut | None:
        """The backend's quick way to a new result, where nothing else needs doing."""
        if self._shortcut is None and self._schedule:
            executable, blueprint = self._executable, self._blueprint
            converts = self._storage != blueprint.network.dtype or any(
                intake.copied is not None for intake in self._intakes
            )
            if not converts and not self._writes_diagonal:
                constants = [array for _, array in blueprint.constants]
                self._shortcut = executable.shortcut(self._forms, constants, self._result_form)
        return self._shortcut

    def run(self, arrays: Sequence[Array], out: Array | None = None) -> Array:
        """The result as an array: `out`, a view of an operand, or else a new one."""
        network = self._blueprint.network
        if self._blueprint.rearranges:
            return self._rearrange(arrays)
        if self._schedule is None:
            return self._zeros(network.dtype)
        executable = self._executable
        operands = [intake.apply(array) for intake, array in zip(self._intakes, arrays)]
        operands += [array for _, array in self._blueprint.constants]
        if out is not None:
            result = out
        elif self._writes_diagonal:
            result = self._zeros(self._storage)
        else:
            result = allocate(self._blueprint.backend, self._result_form)
        executable.run(operands, result)
        return result if self._storage == network.dtype else result.astype(network.dtype)

    def _rearrange(self, arrays: Sequence[Array]) -> Array:
        network = self._blueprint.network
        axes, labels = network.operands[0].axes, tuple(dict.fromkeys(network.output))
        source = arrays[0] if arrays else self._blueprint.constants[0][1]
        view = view_by_labels(source, axes, labels)
        if self._writes_diagonal:
            result = self._zeros(network.dtype)
            view_by_labels(result, network.output, labels)[...] = view
            return result
        may_alias = bool(arrays) and set(axes) == set(labels)
        return view.astype(network.dtype, order=self._order, copy=not may_alias)

    def _required_strides(self, out_strides: tuple[int, ...] | None) -> Strides | None:
        network = self._blueprint.network
        if out_strides is not None:
            strides = [stride // self._storage.itemsize for stride in out_strides]
        elif self._order != "K" or self._writes_diagonal:
            strides = contiguous_strides(network.shape, self._order)
        else:
            return None
        return label_strides(network.output, network.shape, strides)

    def _zeros(self, dtype: DType) -> Array:
        backend, network = self._blueprint.backend, self._blueprint.network
        require_room(backend, network, 0)
        return backend.arrays.zeros(network.shape, dtype, "F" if self._order == "F" else "C")

    @cached_property
    def _peak_bytes(self) -> int:
        if self._schedule is None:
            return 0
        network = self._blueprint.network
        unrounded = prod(network.shape) * self._storage.itemsize * (self._storage != network.dtype)
        return self._schedule.peak_bytes + unrounded + sum(i.copied_bytes for i in self._intakes)

    @cached_property
    def _result_form(self) -> ArrayForm:
        assert self._schedule
        network, itemsize = self._blueprint.network, self._storage.itemsize
        strides = tuple(self._schedule.result.get(label, 1) * itemsize for label in network.output)
        return ArrayForm(network.shape, strides, self._storage)

    @cached_property
    def _executable(self) -> Executable:
        assert self._schedule
        require_room(self._blueprint.backend, self._blueprint.network, self._peak_bytes)
        return self._blueprint.backend.load(self._schedule)


def require_room(backend: Backend, network: Network, working_bytes: int) -> None:
    """Refuse, before any work, a contraction that could never fit the device."""
    if len(network.output) > _MOST_AXES:
        raise ShapeError(
            f"the result has {len(network.output)} axes; an array can have {_MOST_AXES}"
        )
    result_bytes = prod(network.shape) * network.dtype.itemsize
    if result_bytes + working_bytes > backend.capacity:
        raise OutOfMemoryError(
            f"the result needs {format_bytes(result_bytes)} and the steps "
            f"{format_bytes(working_bytes)}, but the device has {format_bytes(backend.capacity)}"
        )


def allocate(backend: Backend, form: ArrayForm) -> Array:
    """An uninitialised array of a form that has no gaps."""
    if backend.device is None:
        return np.ndarray(form.shape, form.dtype, strides=form.strides)
    order = sorted(range(len(form.shape)), key=lambda axis: -form.strides[axis])
    array = backend.arrays.empty([form.shape[axis] for axis in order], form.dtype)
    return array.transpose([order.index(axis) for axis in range(len(order))])


def contiguous_strides(shape: Shape, order: str = "C") -> list[int]:
    """Strides in elements, in Fortran's order for `"F"` and otherwise in C's."""
    axes = range(len(shape))
    strides = dense_strides(axes[::-1] if order == "F" else axes, shape)
    return [strides[axis] for axis in axes]


def _is_fortran(form: ArrayForm) -> bool:
    expected = contiguous_strides(form.shape, "F")
    return all(
        length <= 1 or stride == elements * form.dtype.itemsize
        for length, stride, elements in zip(form.shape, form.strides, expected)
    )
