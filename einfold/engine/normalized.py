"""The body of a call under `boundary="normalize"`: that under `"zero"`, divided by its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from einfold.engine.call import Call, form_of
from einfold.engine.conversion import convert
from einfold.engine.ordering import Ordered, order_network
from einfold.engine.results import Body
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array, dense_form
from einfold.executor.devices import move
from einfold.options import Options
from einfold.planner.passes.normalize import Divisor, quotient_of
from einfold.planner.plan import Plan


class Normalized(Body):
    """It runs one executable for each network of a `Quotient`, and divides."""

    def __init__(self, ordered: Ordered, call: Call, build: Callable[[Ordered, Call], Any]) -> None:
        """`build` makes those executables."""
        self._ordered, self.device = ordered, call.home
        self._quotient = quotient = quotient_of(ordered.network)
        options, limit = ordered.options, ordered.options.memory_limit
        if limit is not None:
            options = options._replace(memory_limit=max(limit - quotient.unrounded_bytes, 1))
        sums = ordered._replace(network=quotient.sums, options=options)
        self._sums = build(sums, call._replace(out=None, factor_type=None))
        self._divisors = [build(*self._ordered_call(call, each)) for each in quotient.divisors]
        if limit is not None and (needed := self.describe().peak_bytes) > limit:
            raise OutOfMemoryError(
                "boundary 'normalize' keeps its divisor whole; "
                f"the least memory_limit that would do is {needed} bytes"
            )

    def run(self, arrays: Sequence[Array], out: Array | None, factors: Array | None) -> Array:
        result = _as_array(self._sums.run(arrays))
        given = {**self._ordered.originals, **dict(zip(self._ordered.variables, arrays))}
        weights = []
        for (network, sources, shape), executable in zip(self._quotient.divisors, self._divisors):
            operands = [
                move(np.ones(each.shape, each.dtype) if at is None else given[at], self.device)
                for at, each in zip(sources, network.operands)
            ]
            weights.append(_as_array(executable.run(operands)).reshape(shape))
        _divide(result, weights)
        if factors is not None and factors[0] != 1:
            with np.errstate(all="ignore"):
                result *= factors[0]
        self.nbytes = sum(each.nbytes for each in (self._sums, *self._divisors))
        return convert(result, self._ordered.network.dtype, copy=False)

    def describe(self) -> Plan:
        plan: Plan = self._sums.describe()
        for_divisors = [each.describe().peak_bytes for each in self._divisors]
        return replace(plan, peak_bytes=self._quotient.peak_bytes(plan.peak_bytes, for_divisors))

    def load(self) -> None:
        for executable in (self._sums, *self._divisors):
            executable.load()

    def _ordered_call(self, call: Call, divisor: Divisor) -> tuple[Ordered, Call]:
        """A divisor's network with its order, and the call that it gets as part of this one."""
        ordered = self._ordered
        given = dict(zip(ordered.variables, zip(call.forms, call.aligned)))
        given |= {at: (form_of(array), True) for at, array in ordered.originals.items()}
        forms, aligned = zip(
            *(
                (dense_form(each.shape, each.dtype), True) if at is None else given[at]
                for at, each in zip(divisor.sources, divisor.network.operands)
            )
        )
        options = Options(backend=ordered.backend.name, order="any", casting="unsafe")
        own = order_network(divisor.network, options, call.home, fits_device=ordered.fits_device)
        return own, Call(forms, aligned, call.home)


def _as_array(result: Any) -> Array:
    return np.asarray(result) if isinstance(result, np.generic) else result


def _divide(result: Array, weights: Sequence[Array]) -> None:
    """Divide in place, and write 0 wherever a weight is 0."""
    with np.errstate(all="ignore"):
        for weight in weights:
            result /= weight
    for weight in weights:
        if not weight.all():
            np.copyto(result, 0, where=weight == 0)
