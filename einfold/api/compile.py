"""Planning ahead of a call, from arrays or from shapes alone."""

from collections.abc import Mapping
from typing import Any

from einfold.adapters.compiling import unprepared, where_constants_live
from einfold.api.contraction import Contraction
from einfold.planner.plan import Plan


def compile(
    equation: Any,
    *arrays_or_shapes: Any,
    dtypes: Any = None,
    constants: Mapping[int, Any] | None = None,
    **options: Any,
) -> Contraction:
    """Plan once, to call many times.

    A tuple of integers is a shape, and `dtypes` gives those operands one dtype or one each.
    `constants` maps positions in the equation to arrays, which are copied, and left out of both
    `arrays_or_shapes` and later calls. The options are `einsum`'s, apart from `out`.
    """
    with where_constants_live(constants):
        compiled = unprepared(equation, arrays_or_shapes, dtypes, constants, options)
    compiled.prepare()
    return Contraction(compiled)


def plan(equation: Any, *arrays_or_shapes: Any, dtypes: Any = None, **options: Any) -> Plan:
    """The plan that `compile` would make from these arguments. Nothing is allocated or run.

    It is sliced only under `memory_limit` or `max_size`, whatever the device has room for.
    """
    return unprepared(equation, arrays_or_shapes, dtypes, None, options, fits_device=False).plan
