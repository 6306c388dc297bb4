"""The body of a call under `boundary="normalize"`: that under `"zero"`, divided by its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from einfold.engine.call import Call
from einfold.engine.conversion import convert
from einfold.engine.ordering import Ordered, order_network
from einfold.engine.results import Body
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array, dense_form
from einfold.executor.devices import move
from einfold.options import Options
from einfold.planner.bind import bind
from einfold.planner.dtypes import working_dtype
from einfold.planner.passes.normalize import Divisor, divisors
from einfold.planner.plan import Plan


def undivided(ordered: Ordered) -> Ordered:
    """The sums alone. Half precision is rounded after the division, as they may pass its range."""
    network = ordered.network
    wide = network._replace(dtype=working_dtype(network.dtype), normalizes=False)
    return ordered._replace(network=wide)


class Normalized(Body):
    """It runs one executable for the sums, and one for each factor of their divisor."""

    def __init__(self, ordered: Ordered, call: Call, build: Callable[[Ordered, Call], Any]) -> None:
        """`build` makes those executables."""
        self._ordered, self.device = ordered, call.home
        network, limit, sums = ordered.network, ordered.options.memory_limit, undivided(ordered)
        self._wide = sums.network.dtype
        self._unrounded = prod(network.shape) * self._wide.itemsize * (self._wide != network.dtype)
        if limit is not None:
            options = sums.options._replace(memory_limit=max(limit - self._unrounded, 1))
            sums = sums._replace(options=options)
        self._sums = build(sums, call._replace(out=None))
        self._divisors = [] if network.is_empty else divisors(network)
        self._weighers = [build(*self._weigher(call, each)) for each in self._divisors]
        if limit is not None and (needed := self.describe().peak_bytes) > limit:
            raise OutOfMemoryError(
                "boundary 'normalize' keeps its divisor whole; "
                f"the least memory_limit that would do is {needed} bytes"
            )

    def run(self, arrays: Sequence[Array], out: Array | None) -> Array:
        result = _as_array(self._sums.run(arrays))
        given = {**self._ordered.originals, **dict(zip(self._ordered.variables, arrays))}
        weights = []
        for divisor, weigher in zip(self._divisors, self._weighers):
            operands = [
                move(given[n] if isinstance(n, int) else np.ones(n, self._wide), self.device)
                for n in divisor.operands
            ]
            weights.append(_as_array(weigher.run(operands)).reshape(divisor.shape))
        _divide(result, weights)
        self.nbytes = sum(each.nbytes for each in (self._sums, *self._weighers))
        return convert(result, self._ordered.network.dtype, copy=False)

    def describe(self) -> Plan:
        plan: Plan = self._sums.describe()
        # A byte more for each weight says whether it is zero.
        weights = sum(prod(each.shape) * (self._wide.itemsize + 1) for each in self._divisors)
        weighing = max((each.describe().peak_bytes for each in self._weighers), default=0)
        return replace(plan, peak_bytes=max(plan.peak_bytes, weights + weighing) + self._unrounded)

    def load(self) -> None:
        for executable in (self._sums, *self._weighers):
            executable.load()

    def _weigher(self, call: Call, divisor: Divisor) -> tuple[Ordered, Call]:
        ordered = self._ordered
        given = dict(zip(ordered.variables, zip(call.forms, call.aligned)))
        given |= {at: (dense_form(x.shape, x.dtype), True) for at, x in ordered.originals.items()}
        operands = [
            given[n] if isinstance(n, int) else (dense_form(n, self._wide), True)
            for n in divisor.operands
        ]
        forms, aligned = tuple(form for form, _ in operands), tuple(each for _, each in operands)
        options = Options(backend=ordered.backend.name, casting="unsafe", sizes=divisor.sizes)
        shapes, dtypes = [form.shape for form in forms], [form.dtype for form in forms]
        weights = bind(divisor.equation, shapes, dtypes, self._wide, options)
        weighing = order_network(weights, options, call.home, fits_device=ordered.fits_device)
        return weighing, Call(forms, aligned, call.home)


def _as_array(result: Any) -> Array:
    return np.asarray(result) if isinstance(result, np.generic) else result


def _divide(result: Array, weights: Sequence[Array]) -> None:
    """In place, with 0 wherever a weight is 0."""
    with np.errstate(all="ignore"):
        for weight in weights:
            result /= weight
    for weight in weights:
        if not weight.all():
            np.copyto(result, 0, where=weight == 0)
