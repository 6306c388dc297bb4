"""A contraction under `boundary="normalize"`: the one under `"zero"`, divided by its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from einfold.api.blueprint import Blueprint, draw_up
from einfold.api.constants import fold
from einfold.api.contraction import Contraction, deliver
from einfold.api.intake import convert
from einfold.api.placement import move
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array, ArrayForm, dense_form
from einfold.lazy import lazy
from einfold.options import Options
from einfold.planner.bind import bind
from einfold.planner.dtypes import working_dtype
from einfold.planner.plan import Plan
from einfold.planner.windows.divisors import Divisor, divisors


class Normalized(Contraction):
    """Half precision is rounded after the division, since the sums alone may be past its range."""

    def __init__(
        self,
        blueprint: Blueprint,
        forms: tuple[ArrayForm, ...],
        aligned: tuple[bool, ...] | None,
        constants: Mapping[int, Array],
    ) -> None:
        super().__init__(blueprint, forms, aligned)
        network, options = blueprint.network, blueprint.options
        wide = network._replace(dtype=working_dtype(network.dtype))
        self._unrounded_bytes = prod(wide.shape) * wide.dtype.itemsize * (wide != network)
        if options.memory_limit is not None:
            options = options._replace(
                memory_limit=max(options.memory_limit - self._unrounded_bytes, 1)
            )
        sums = blueprint._replace(network=wide, options=options)
        self._sums = Contraction(fold(sums, constants), forms, aligned)
        self._divisors = [] if network.is_empty else divisors(network)
        self._weighers = [_weigher(sums, divisor) for divisor in self._divisors]
        used = {source for divisor in self._divisors for source in divisor.operands}
        self._constants = {at: array.copy() for at, array in constants.items() if at in used}
        if (limit := blueprint.options.memory_limit) is not None and self.plan.peak_bytes > limit:
            raise OutOfMemoryError(
                "boundary 'normalize' keeps its divisor whole; "
                f"the least memory_limit that would do is {self.plan.peak_bytes} bytes"
            )

    @lazy
    def plan(self) -> Plan:
        itemsize = self._sums._blueprint.network.dtype.itemsize
        # A byte more for each weight says whether it is zero.
        weights = sum(prod(divisor.shape) * (itemsize + 1) for divisor in self._divisors)
        weighing = max((weigher.plan.peak_bytes for weigher in self._weighers), default=0)
        peak = max(self._sums.plan.peak_bytes, weights + weighing) + self._unrounded_bytes
        return replace(self._sums.plan, peak_bytes=peak)

    def _prepare(self) -> None:
        for contraction in (self._sums, *self._weighers):
            contraction._prepare()

    def _contract(self, arrays: Sequence[Array], out: Any) -> Any:
        blueprint = self._blueprint
        home = self._check_call(arrays, out)
        result = _as_array(self._sums(*arrays))
        given = self._constants | dict(zip(blueprint.variables, arrays))
        weights = []
        for divisor, weigher in zip(self._divisors, self._weighers):
            operands = (
                move(given[n] if isinstance(n, int) else np.ones(n, result.dtype), home)
                for n in divisor.operands
            )
            weights.append(_as_array(weigher(*operands)).reshape(divisor.shape))
        _divide(result, weights)
        result = convert(result, blueprint.network.dtype, copy=False)
        if out is not None:
            return deliver(result, out)
        return result[()] if home is None and not result.ndim else result


def _weigher(sums: Blueprint, divisor: Divisor) -> Contraction:
    network = sums.network
    shapes = [network.operands[n].shape if isinstance(n, int) else n for n in divisor.operands]
    dtypes = [
        network.operands[n].dtype if isinstance(n, int) else network.dtype for n in divisor.operands
    ]
    options = Options(backend=sums.backend.name, casting="unsafe", sizes=divisor.sizes)
    weights = bind(divisor.equation, shapes, dtypes, network.dtype, options)
    forms = tuple(map(dense_form, shapes, dtypes))
    return Contraction(draw_up(weights, options, sums.home, {}, sums.fits_device), forms)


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
