"""A contraction under `boundary="normalize"`: the one under `"zero"`, divided by its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einfold.api.blueprint import Blueprint, draw_up
from einfold.api.constants import fold
from einfold.api.contraction import Contraction
from einfold.api.intake import convert, form_of
from einfold.api.placement import common_device, move
from einfold.executor.backend import Array, ArrayForm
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
        network = blueprint.network
        wide = blueprint._replace(network=network._replace(dtype=working_dtype(network.dtype)))
        self._sums = Contraction(fold(wide, constants), forms, aligned)
        self._divisors = divisors(network)
        used = {source for divisor in self._divisors for source in divisor.operands}
        self._constants = {at: array.copy() for at, array in constants.items() if at in used}
        self._contractions: dict[int, Contraction] = {}

    @lazy
    def plan(self) -> Plan:
        return self._sums.plan

    def _prepare(self) -> None:
        self._sums._prepare()

    def _contract(self, arrays: Sequence[Array], out: Any) -> Any:
        blueprint = self._blueprint
        self._check_operands(arrays)
        home = common_device(arrays) if arrays else blueprint.home
        if out is not None:
            self._check_out(out, home)
        result = _as_array(self._sums(*arrays))
        if not blueprint.network.is_empty:
            given = self._constants | dict(zip(blueprint.variables, arrays))
            ones = np.ones((), result.dtype)
            weights = []
            for number, divisor in enumerate(self._divisors):
                operands = [
                    move(given[n] if isinstance(n, int) else np.full(n, ones), home)
                    for n in divisor.operands
                ]
                weight = self._contraction(number, divisor, operands)(*operands)
                weights.append(_as_array(weight).reshape(divisor.shape))
            _divide(result, weights)
        result = convert(result, blueprint.network.dtype, copy=False)
        if out is not None:
            (np.asarray(out) if home is None else out)[...] = convert(result, out.dtype, copy=False)
            return out
        return result[()] if home is None and not result.ndim else result

    def _contraction(self, number: int, divisor: Divisor, operands: list[Array]) -> Contraction:
        if number not in self._contractions:
            blueprint, forms = self._sums._blueprint, tuple(map(form_of, operands))
            options = Options(
                backend=blueprint.backend.name,
                casting="unsafe",
                sizes=divisor.sizes,
                memory_limit=blueprint.options.memory_limit,
            )
            shapes, _, dtypes = zip(*forms)
            network = bind(divisor.equation, shapes, dtypes, blueprint.network.dtype, options)
            drawn = draw_up(network, options, common_device(operands), {})
            self._contractions[number] = Contraction(drawn, forms)
        return self._contractions[number]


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
