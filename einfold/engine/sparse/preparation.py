"""From the operands of a sparse call to what its steps take."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from einfold.engine.conversion import require_no_negatives
from einfold.executor.backend import Array
from einfold.executor.devices import Device, move
from einfold.executor.sparse.checks import as_list, require_in_range
from einfold.executor.sparse.entries import Entries, coalesced, on_labels, regrouped
from einfold.executor.views import viewer
from einfold.planner.bind import Network, counts_of
from einfold.planner.dtypes import working_dtype
from einfold.planner.sparse.steps import keeps_duplicates


def check_indices(operands: Sequence[Any], skipped: Container[int] = ()) -> None:
    """An operand that is given twice is checked once."""
    sparse = [at for at, x in enumerate(operands) if type(x) is Entries and at not in skipped]
    for at in {id(operands[at]): at for at in sparse}.values():
        require_in_range(operands[at], f"operand {at}")


def prepared(network: Network, at: int, given: Any, device: Device, keeps_dtype: bool) -> Any:
    """The operand on the device, with one axis for each label. It is in the working dtype, unless
    it is dense and `keeps_dtype`."""
    operand = network.operands[at]
    if type(given) is not Entries:
        array = viewer(operand.axes, operand.labels)(move(given, device).reshape(operand.shape))
        is_ready = keeps_dtype and has_whole_strides(array)
        return array if is_ready else _converted(network, at, array)
    entries = given.moved(device)
    if not keeps_duplicates(network, at):
        entries = coalesced(entries)
    entries = on_labels(split(network, at, entries), operand.axes, operand.labels)
    values = _converted(network, at, entries.values)
    return entries._replace(values=as_list(values, values.dtype))


def split(network: Network, at: int, entries: Entries) -> Entries:
    """An operand with an axis for each label of a group."""
    if not (network.equation.groups and network.equation.groups[at]):
        return entries
    operand = network.operands[at]
    counts = counts_of(network.equation, at, len(operand.axes))
    return regrouped(entries, [1] * len(counts), operand.shape, counts)


def has_whole_strides(array: Array) -> bool:
    """Whether each is a number of elements."""
    return not any(stride % array.itemsize for stride in array.strides)


def _converted(network: Network, at: int, array: Array) -> Array:
    dtype, working = network.dtype, working_dtype(network.dtype)
    if network.semiring.takes_no_negatives and array.size:
        require_no_negatives(array, at, network.semiring)
    if array.dtype.kind == "c" and dtype.kind not in "bcO":
        array = array.real
    is_whole = has_whole_strides(array)
    if array.dtype != working or dtype != working or not is_whole:
        with np.errstate(all="ignore"):
            array = array.astype(dtype, copy=not is_whole).astype(working, copy=False)
    # Without the new axis, NumPy would give a scalar for an array that has no axes.
    return array[None].conj()[0, ...] if at in network.conjugated else array
