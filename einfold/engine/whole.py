"""The body of a call that runs in one piece: the usual case."""

from collections.abc import Sequence
from math import prod

from einfold.engine.call import Call
from einfold.engine.conversion import convert, plan_input
from einfold.engine.ordering import Ordered
from einfold.engine.results import Body, new_form, require_room, zeros
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, FastPath, Runner, prepare
from einfold.executor.schedules import load, target_of
from einfold.lazy import lazy
from einfold.planner.lowering import Problem, Strides, contiguous_strides, label_strides
from einfold.planner.plan import Plan, describe


class Whole(Body):
    """It converts the operands that the backend cannot read in place, and runs one schedule."""

    def __init__(self, ordered: Ordered, call: Call, writes_out: bool) -> None:
        network, backend = ordered.network, ordered.backend
        self.ordered, self.call = ordered, call
        self.device, self.writes_out = backend.device, writes_out
        self._out = call.out.form if call.out and writes_out else None
        self._storage = backend.storage_dtype(network.dtype)
        self._constants = [array for _, array in ordered.constants]
        # Windows would convert an element once for each tap, and a cluster has other backends.
        may_convert = network.is_plain and ordered.options.executor is None
        self.inputs = [
            plan_input(network, position, form, is_aligned, backend, may_convert)
            for position, form, is_aligned in zip(ordered.variables, call.forms, call.aligned)
        ]
        problem = Problem(
            network.sizes,
            (*(each.tensor for each in self.inputs), *(tensor for tensor, _ in ordered.constants)),
            ordered.pairings,
            self._storage,
            self._required_strides(),
            ordered.options.precision,
            network.semiring,
            ordered.is_scaled,
        )
        self.schedule = target_of(backend).lower(problem)
        unrounded = prod(network.shape) * self._storage.itemsize * (self._storage != network.dtype)
        copied = sum(each.copied_bytes for each in self.inputs)
        self.peak_bytes = self.schedule.peak_bytes + unrounded + copied

    def run(self, arrays: Sequence[Array], out: Array | None, factors: Array | None) -> Array:
        network, backend, runner = self.ordered.network, self.ordered.backend, self._runner
        operands = [each.apply(array) for each, array in zip(self.inputs, arrays)]
        if out is not None:
            result = out
        elif network.writes_diagonal:
            result = zeros(backend, network, self._storage, self.ordered.result_order)
        else:
            result = allocate(backend, self._result_form)
        runner.run(operands + self._constants, result, factors)
        return result if self._storage == network.dtype else convert(result, network.dtype)

    def describe(self) -> Plan:
        ordered, steps = self.ordered, self.ordered.folded + self.schedule.steps
        return describe(ordered.network, ordered.tree, steps, self.peak_bytes, ordered.backend.name)

    def load(self) -> None:
        prepare(self._runner)

    def fast_path(self, forms: Sequence[ArrayForm], result: ArrayForm | None) -> FastPath | None:
        network = self.ordered.network
        converts = self._storage != network.dtype or any(each.select for each in self.inputs)
        if converts or network.writes_diagonal:
            return None
        result = result or self._out or self._result_form
        return self._runner.fast_path(forms, self._constants, result, self.writes_out)

    def _required_strides(self) -> Strides | None:
        network = self.ordered.network
        if self._out is not None:
            strides = [stride // self._storage.itemsize for stride in self._out.strides]
        elif self.ordered.result_order != "any" or network.writes_diagonal:
            strides = contiguous_strides(network.shape, self.ordered.result_order)
        else:
            return None
        return label_strides(network.output, network.shape, strides)

    @lazy
    def _result_form(self) -> ArrayForm:
        ordered = self.ordered
        return new_form(ordered.network, self._storage, ordered.result_order, self.schedule.result)

    @lazy
    def _runner(self) -> Runner:
        require_room(self.ordered.backend, self.ordered.network, self.peak_bytes)
        runner = load(self.schedule, self.ordered.backend)
        self.nbytes = runner.nbytes
        return runner
