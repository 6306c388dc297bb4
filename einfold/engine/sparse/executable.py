"""A call whose operands are NumPy or CuPy arrays and `Entries`."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

from einfold.cache import MIB, cached
from einfold.engine.call import require_array
from einfold.engine.factors import Factors, scaled_dtype, widest_type
from einfold.engine.sparse.description import describe_sparse, working_bytes
from einfold.engine.sparse.preparation import check_indices, has_whole_strides, prepared
from einfold.engine.sparse.results import dense_result, empty_sum, sparse_result
from einfold.engine.sparse.steps import GatherStep, runner_of
from einfold.engine.template import Template
from einfold.errors import ArgumentError, EinfoldError, IndexingError, OutOfMemoryError
from einfold.executor.backends import choose_backend
from einfold.executor.devices import Device, common_device, current, move
from einfold.executor.sparse.addresses import AddressedGather
from einfold.executor.sparse.entries import Entries
from einfold.lazy import lazy
from einfold.log import log
from einfold.planner.bind import Labels, Shape, bind
from einfold.planner.dtypes import DType, dtype_with_out, result_dtype, working_dtype
from einfold.planner.plan import Plan
from einfold.planner.render import format_bytes
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.sparse.costs import GATHER
from einfold.planner.sparse.steps import (
    SparseStep,
    beside_absent_entries,
    is_read_in_place,
    is_result_sparse,
    plan_steps,
    widened_operands,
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
    return executable_of(template, forms, dtype, home_of(operands), is_dense or out is not None)


def executable_of(
    template: Template,
    forms: tuple[CountedForm, ...],
    dtype: DType | None,
    home: Device,
    is_dense: bool,
) -> "SparseExecutable":
    build = SparseExecutable if template.options.is_watched else _cached_executable
    return build(template, forms, dtype, home, is_dense)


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
        self._beside_absent_entries = beside_absent_entries(steps, counts)
        self._widened = widened_operands(network, steps) if self._backend.name == "cpu" else set()
        self.nbytes = template.nbytes + network.nbytes + _STEP_BYTES * len(steps)
        log("planned", perf_counter() - began, template.equation)

    def describe(self) -> Plan:
        return describe_sparse(
            self._network, self._counts, self._runners, self._widened, self._options, self._backend
        )

    def run(self, operands: Sequence[Any], out: Any, factors: Factors | None) -> Any:
        with current(self._backend.device):
            check_indices(operands, skipped=self._checked_by_kernels)
            try:
                result = self._evaluate(operands)
            except IndexingError:
                check_indices(operands)  # A kernel does not say which index is wrong.
                raise
            if self._is_sparse:
                return sparse_result(self._network, result, factors).moved(self._home)
            return dense_result(
                self._network, self._options, move(result, self._home), out, factors
            )

    def by_address(self, operands: Sequence[Any]) -> tuple[AddressedGather, Labels, Shape] | None:
        """For a call that is one gather of its operands as they are: that, the positions of its
        inputs, and the shape of its result, which is in C order."""
        if not self._is_one_gather:
            return None
        ((step, runner),) = self._runners
        entries, *factors = (operands[at] for at in step.inputs)
        is_whole = all(map(has_whole_strides, factors)) and entries.values.flags.c_contiguous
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
            and all(
                x.axes == x.labels and (x.dtype == self._dtype or at in self._widened)
                for at, x in enumerate(network.operands)
            )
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

    def _evaluate(self, operands: Sequence[Any]) -> Any:
        network, device = self._network, self._backend.device
        if network.is_empty:
            return empty_sum(network, self._is_sparse, self._backend.arrays)
        tensors = [
            prepared(network, at, x, device, at in self._widened) for at, x in enumerate(operands)
        ]
        result = self._run_steps(self._runners, tensors)
        if self._may_have_used_absent_entries(tensors, result):
            tensors = [prepared(network, at, x, device, False) for at, x in enumerate(operands)]
            return self._run_steps(self._all_sparse_runners, tensors)
        return result

    def _may_have_used_absent_entries(self, operands: Sequence[Any], result: Any) -> bool:
        """In a dense intermediate an absent entry is a zero, and an infinity makes NaN of that."""
        xp, suspects = self._backend.arrays, self._beside_absent_entries
        if not (suspects and self._dtype.kind in "fc" and xp.isnan(_numbers_in(result)).any()):
            return False
        causes = {at for at, x in enumerate(operands) if not xp.isfinite(_numbers_in(x)).all()}
        return not causes or not causes.isdisjoint(suspects)  # With no cause, a step overflowed.

    def _planned(self, is_all_sparse: bool) -> _Runners:
        network, options = self._network, self._options
        steps = plan_steps(network, self._counts, options, self._is_sparse, is_all_sparse)
        needed = working_bytes(network, steps)
        if needed > (limit := min(options.memory_limit or needed, self._backend.capacity)):
            raise OutOfMemoryError(
                f"the steps need {format_bytes(needed)}, but may use {format_bytes(limit)}; "
                "a call with a sparse operand is not sliced"
            )
        return [(step, runner_of(step, network, options, self._backend)) for step in steps]

    @lazy
    def _all_sparse_runners(self) -> _Runners:
        return self._planned(True)

    def _run_steps(self, runners: _Runners, operands: Sequence[Any]) -> Any:
        tensors = dict(enumerate(operands))
        with reporting(self._options.progress, "Steps", len(runners)) as report:
            for done, (step, run) in enumerate(runners):
                tensors[len(operands) + done] = run([tensors.pop(n) for n in step.inputs])
                report(done + 1)
        return tensors.popitem()[1]


def _numbers_in(tensor: Any) -> Any:
    return tensor.values if type(tensor) is Entries else tensor


@cached(16 * MIB, lambda executable, *_: executable.nbytes)
def _cached_executable(*arguments: Any) -> SparseExecutable:
    return SparseExecutable(*arguments)
