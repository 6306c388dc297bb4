"""A call whose operands are NumPy or CuPy arrays and `Entries`."""

from collections.abc import Callable, Container, Sequence
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from einfold.cache import MIB, cached
from einfold.engine.arguments import template_of
from einfold.engine.call import require_array
from einfold.engine.conversion import require_no_negatives
from einfold.engine.factors import Factors, as_array, scaled_dtype, widest_type
from einfold.engine.sparse.description import describe_sparse, working_bytes
from einfold.engine.sparse.steps import GatherStep, runner_of
from einfold.engine.template import Template
from einfold.errors import ArgumentError, EinfoldError, IndexingError, OutOfMemoryError
from einfold.executor.backend import Array
from einfold.executor.backends import choose_backend
from einfold.executor.devices import Device, common_device, current, move
from einfold.executor.sparse.addresses import AddressedGather
from einfold.executor.sparse.checks import as_list, require_in_range
from einfold.executor.sparse.entries import Entries, coalesced, on_labels, regrouped
from einfold.executor.views import viewer
from einfold.lazy import lazy
from einfold.log import log
from einfold.options import DEFAULTS
from einfold.planner.bind import Labels, Network, Shape, bind, counts_of
from einfold.planner.dtypes import DType, dtype_with_out, require_cast, result_dtype, working_dtype
from einfold.planner.parse import Equation, Groups
from einfold.planner.plan import Plan
from einfold.planner.render import format_bytes
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.sparse.costs import GATHER
from einfold.planner.sparse.steps import (
    SparseStep,
    is_read_in_place,
    is_result_sparse,
    keeps_duplicates,
    multiplies_gaps,
    plan_steps,
)
from einfold.progress import reporting

_STEP_BYTES = 2**14  # With a gather's programs.

_Runners = list[tuple[SparseStep, Callable[[Sequence[Any]], Any]]]


class CountedForm(NamedTuple):
    """What a plan needs to know of an operand."""

    shape: Shape
    dtype: DType
    entries: int | None = None
    """How many it stores, if it is sparse."""


def counted_form(operand: Any) -> CountedForm:
    if type(operand) is Entries:
        return CountedForm(operand.shape, operand.values.dtype, len(operand.values))
    return CountedForm(operand.shape, operand.dtype)


def home_of(operands: Sequence[Any]) -> Device:
    return common_device([x.values if type(x) is Entries else x for x in operands])


def contract_sparse(
    template: Template,
    operands: Sequence[Any],
    out: Any = None,
    factors: Factors | None = None,
    is_dense: bool = False,
) -> Any:
    """A sparse result is `Entries`, which may share an operand's arrays. There is none with `out`,
    or if it `is_dense`."""
    try:
        return executable_for(template, operands, out, factors, is_dense).run(
            operands, out, factors
        )
    except MemoryError as error:
        if isinstance(error, EinfoldError):
            raise
        raise OutOfMemoryError(f"out of memory: {error}") from None


def executable_for(
    template: Template,
    operands: Sequence[Any],
    out: Any = None,
    factors: Factors | None = None,
    is_dense: bool = False,
) -> "SparseExecutable":
    forms, dtype, options = tuple(map(counted_form, operands)), template.dtype, template.options
    dtypes = [form.dtype for form in forms]
    if out is not None:
        require_array(out)
        dtype = dtype_with_out(dtypes, dtype, out.dtype, options.casting)
    if factors:
        promoted = result_dtype(dtypes, dtype, "unsafe")
        dtype = scaled_dtype(promoted, template.dtype is not None, widest_type(factors), options)
    build = SparseExecutable if options.is_watched else _cached_executable
    return build(template, forms, dtype, home_of(operands), is_dense or out is not None)


class SparseExecutable:
    """The steps for operands of fixed shapes, dtypes and numbers of entries. It keeps nothing that
    depends on their contents, so one that was changed in place is read anew."""

    def __init__(
        self,
        template: Template,
        forms: tuple[CountedForm, ...],
        dtype: DType | None,
        home: Device,
        is_dense: bool = False,
    ) -> None:
        """If it `is_dense`, the result is so whatever the operands are."""
        began, options = perf_counter(), template.options
        if options.executor is not None:
            raise ArgumentError("a call with a sparse operand cannot run on a cluster")
        shapes, dtypes, counts = zip(*forms)
        network = bind(template.equation, shapes, dtypes, dtype, options)
        self._network = network = network._replace(dtype=network.dtype.newbyteorder("="))
        self._options, self._home, self._dtype = options, home, working_dtype(network.dtype)
        self._backend = choose_backend(options.backend, home, network.dtype, *dtypes)
        self._is_sparse = is_result_sparse(network, counts) and not is_dense
        self._counts = counts
        self._runners = self._planned(False)
        steps = [step for step, _ in self._runners]
        self._may_spoil = self._dtype.kind in "fc" and multiplies_gaps(steps, counts)
        self.nbytes = template.nbytes + network.nbytes + _STEP_BYTES * len(steps)
        log("planned", perf_counter() - began, template.equation)

    def describe(self) -> Plan:
        return describe_sparse(
            self._network, self._counts, self._runners, self._options, self._backend
        )

    def run(self, operands: Sequence[Any], out: Any, factors: Factors | None) -> Any:
        with current(self._backend.device):
            _check(operands, skipped=self._checked_by_kernels)
            try:
                result = self._empty() if self._network.is_empty else self._result(operands)
            except IndexingError:
                _check(operands)  # A kernel does not say which index is wrong.
                raise
            if self._is_sparse:
                return self._sparse_result(result, factors)
            return self._dense_result(move(result, self._home), out, factors)

    def by_address(self, operands: Sequence[Any]) -> tuple[AddressedGather, Labels, Shape] | None:
        """For a call that is one gather of its operands as they are: that, the positions of its
        inputs, and the shape of its result, which is in C order."""
        if not self._is_one_gather:
            return None
        ((step, runner),) = self._runners
        entries, *factors = (operands[at] for at in step.inputs)
        is_whole = not any(stride % x.itemsize for x in factors for stride in x.strides)
        is_whole = is_whole and entries.values.flags.c_contiguous
        gather = cast(GatherStep, runner).by_address(entries, factors) if is_whole else None
        return gather and (gather, step.inputs, self._network.shape)

    @lazy
    def _is_one_gather(self) -> bool:
        network, backend = self._network, self._backend
        return (
            [step.kind for step, _ in self._runners] == [GATHER]
            and backend.name != "numpy"
            and backend.device == self._home
            and network.semiring == SUM_PRODUCT
            and all(x.axes == x.labels and x.dtype == self._dtype for x in network.operands)
            and network.dtype == self._dtype
            and network.output == network.kept != ()
            and self._options.order != "F"
            and not (self._is_sparse or network.is_empty)
            and not (network.conjugated or network.equation.groups)
        )

    @lazy
    def _checked_by_kernels(self) -> set[int]:
        """The operands that nothing reads before a CPU's gather does, which checks the indices."""
        if self._backend.name != "cpu" or self._network.is_empty:
            return set()
        gathered = {
            step.inputs[0]
            for step, _ in self._runners
            if step.kind == GATHER and (step.entries is None or len(step.inputs) > 1)
        }
        operands = gathered.intersection(range(len(self._counts)))
        return {at for at in operands if is_read_in_place(self._network, at)}

    def _result(self, operands: Sequence[Any]) -> Any:
        tensors = [self._prepared(at, operand) for at, operand in enumerate(operands)]
        result = self._evaluate(self._runners, tensors)
        if self._may_spoil and self._has_nan(result):  # It may be an absent entry times infinity.
            return self._evaluate(self._runners_with_gaps, tensors)
        return result

    def _planned(self, keeps_gaps: bool) -> _Runners:
        network, options = self._network, self._options
        steps = plan_steps(network, self._counts, options, self._is_sparse, keeps_gaps)
        needed = working_bytes(network, steps)
        if needed > (limit := min(options.memory_limit or needed, self._backend.capacity)):
            raise OutOfMemoryError(
                f"the steps need {format_bytes(needed)}, but may use {format_bytes(limit)}; "
                "a call with a sparse operand is not sliced"
            )
        return [(step, runner_of(step, network, options, self._backend)) for step in steps]

    @lazy
    def _runners_with_gaps(self) -> _Runners:
        return self._planned(True)

    def _evaluate(self, runners: _Runners, operands: Sequence[Any]) -> Any:
        tensors = dict(enumerate(operands))
        with reporting(self._options.progress, "Steps", len(runners)) as report:
            for done, (step, run) in enumerate(runners):
                tensors[len(operands) + done] = run([tensors.pop(n) for n in step.inputs])
                report(done + 1)
        return tensors.popitem()[1]

    def _prepared(self, at: int, given: Any) -> Any:
        """The operand on the backend's device, in the working dtype, with one axis a label."""
        network, device = self._network, self._backend.device
        operand = network.operands[at]
        if type(given) is not Entries:
            array = move(given, device).reshape(operand.shape)
            return self._converted(at, viewer(operand.axes, operand.labels)(array))
        entries = given.moved(device)
        if not keeps_duplicates(network, at):
            entries = coalesced(entries)
        entries = on_labels(split(network, at, entries), operand.axes, operand.labels)
        return entries._replace(values=as_list(self._converted(at, entries.values), self._dtype))

    def _converted(self, at: int, array: Array) -> Array:
        dtype, semiring = self._network.dtype, self._network.semiring
        if semiring.takes_no_negatives and array.size:
            require_no_negatives(array, at, semiring)
        if array.dtype.kind == "c" and dtype.kind not in "bcO":
            array = array.real
        is_whole = not any(stride % array.itemsize for stride in array.strides)
        if array.dtype != self._dtype or dtype != self._dtype or not is_whole:
            with np.errstate(all="ignore"):
                array = array.astype(dtype, copy=not is_whole).astype(self._dtype, copy=False)
        if at in self._network.conjugated:
            return self._backend.arrays.asarray(array.conj(), self._dtype)
        return array

    def _has_nan(self, result: Any) -> bool:
        array = result.values if type(result) is Entries else result
        return bool(self._backend.arrays.isnan(array).any())

    def _empty(self) -> Any:
        network, xp = self._network, self._backend.arrays
        shape = tuple(network.sizes[label] for label in network.kept)
        if not self._is_sparse:
            return xp.full(shape, network.semiring.zero, self._dtype)
        return Entries(shape, xp.empty(0, self._dtype), (xp.empty(0, np.int64),) * len(shape))

    def _dense_result(self, array: Array, out: Any, factors: Factors | None) -> Any:
        network, options = self._network, self._options
        labels = tuple(dict.fromkeys(network.output))
        array = array.reshape([network.sizes[label] for label in labels])
        order = "F" if options.order == "F" else "C"
        is_laid_out = array.flags[f"{order}_CONTIGUOUS"] or options.order == "any"
        is_whole = labels == network.output and network.merged_shape == array.shape
        if is_laid_out and is_whole and out is None and not factors:
            with np.errstate(all="ignore"):
                array = array.astype(network.dtype, copy=False)
            return array[()] if isinstance(array, np.ndarray) and not array.ndim else array
        if out is not None:
            require_cast(network.dtype, out.dtype, options.casting, "the result")
        groups = _groups_of(network)
        equation = Equation((labels,), network.output, ((), groups) if groups else ())
        own = DEFAULTS._replace(order=order, casting="unsafe", semiring=options.semiring)
        return template_of(equation, network.dtype, own).contract([array], out, factors)

    def _sparse_result(self, entries: Entries, factors: Factors | None) -> Entries:
        network, values = self._network, entries.values
        with np.errstate(all="ignore"):
            values = values * as_array(factors, network.dtype)[0] if factors else values
            entries = entries._replace(values=values.astype(network.dtype, copy=False))
        labels = network.kept
        if missing := tuple(n for n in dict.fromkeys(network.output) if n not in labels):
            dtype = entries.indices[0].dtype if labels else np.int64
            indices = (*entries.indices, *[entries.arrays.zeros(len(values), dtype)] * len(missing))
            entries = entries._replace(shape=(*entries.shape, *[1] * len(missing)), indices=indices)
        entries = entries.on_axes([(*labels, *missing).index(n) for n in network.output])
        return merged(network, entries).moved(self._home)


def _check(operands: Sequence[Any], skipped: Container[int] = ()) -> None:
    """An operand that is given twice is checked once."""
    sparse = {
        id(x): at for at, x in enumerate(operands) if type(x) is Entries and at not in skipped
    }
    for at in sparse.values():
        require_in_range(operands[at], f"operand {at}")


def split(network: Network, at: int, entries: Entries) -> Entries:
    """An operand with an axis for each label of a group."""
    if not (network.equation.groups and network.equation.groups[at]):
        return entries
    operand = network.operands[at]
    counts = counts_of(network.equation, at, len(operand.axes))
    return regrouped(entries, [1] * len(counts), operand.shape, counts)


def merged(network: Network, entries: Entries) -> Entries:
    """The result with one axis for each group."""
    if not _groups_of(network):
        return entries
    counts = counts_of(network.equation, -1, len(network.output))
    return regrouped(entries, counts, network.merged_shape, [1] * len(counts))


def _groups_of(network: Network) -> Groups:
    """The output's groups, once its ellipsis has become labels."""
    counts = counts_of(network.equation, -1, len(network.output))
    ends = accumulate(counts)
    return tuple((end - count, end) for count, end in zip(counts, ends) if count != 1)


@cached(16 * MIB, lambda executable, *_: executable.nbytes)
def _cached_executable(*arguments: Any) -> SparseExecutable:
    return SparseExecutable(*arguments)
