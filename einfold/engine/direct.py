"""Which templates have direct calls: those that the CPU plans and runs without leaving machine
code, whatever their shapes. `executor.cpu.direct` says which calls those are."""

from functools import cache
from itertools import chain
from types import ModuleType

from einfold.engine.budget import UNOPTIMIZED_BYTES
from einfold.errors import PathError
from einfold.executor.backend import FastPath
from einfold.executor.backends import get_backend
from einfold.executor.free_memory import least_budget
from einfold.lazy import loading
from einfold.options import DEFAULTS, Options
from einfold.planner.brackets import Affine
from einfold.planner.dtypes import DType
from einfold.planner.order.exact import MOST_ALWAYS_EXACT
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import tree_from_path
from einfold.planner.parse import Equation

_FREE_OPTIONS = ("optimize", "order", "backend", "casting", "precision", "seed", "time_limit")
_NUMPYS_STRATEGIES = ("greedy", "optimal")


def direct_path(equation: Equation, dtype: DType | None, options: Options) -> FastPath | None:
    is_direct = options is DEFAULTS or _is_direct(options)
    tree = _tree(options.optimize, len(equation.terms)) if is_direct else None
    if tree is None or Affine in map(type, chain(equation.output, *equation.terms)):
        return None
    plan_cache, most_bytes = _load()
    if options.optimize is False:
        most_bytes = min(most_bytes, UNOPTIMIZED_BYTES)
    path: FastPath = plan_cache.direct_path(equation, dtype, options.order, most_bytes, tree)
    return path


def _is_direct(options: Options) -> bool:
    usual = DEFAULTS._replace(**{name: getattr(options, name) for name in _FREE_OPTIONS})
    return options == usual and options.order != "A" and options.backend in ("auto", "cpu")


def _tree(strategy: object, count: int) -> Tree | None:
    """The order if it is the same for all sizes, no steps for the exact search, or else None."""
    if strategy == "auto" or (strategy in _NUMPYS_STRATEGIES and count < 3):
        return ((0, 1),) if count == 2 else () if count <= MOST_ALWAYS_EXACT else None
    if strategy is not False and type(strategy) is not tuple:
        return None
    try:
        tree = tree_from_path([range(count)] if strategy is False else strategy, count)
    except PathError:
        return None  # It is reported after any mistake in the operands.
    return tuple((min(pair), max(pair)) for pair in tree)


@cache
def _load() -> tuple[ModuleType, int]:
    with loading():
        from einfold.executor.cpu import plan_cache

    return plan_cache, least_budget(get_backend("cpu"))
