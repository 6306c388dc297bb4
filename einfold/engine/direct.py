"""Which templates have direct calls: those that the CPU plans and runs without leaving machine
code, whatever their shapes. `executor.cpu.direct` says which calls those are. On a GPU the same
templates have a short path for calls whose shapes have not recurred yet."""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

from einfold.engine.budget import UNOPTIMIZED_BYTES
from einfold.errors import PathError
from einfold.executor.backend import Backend, FastPath
from einfold.executor.backends import get_backend, open_first_calls
from einfold.executor.cpu.numbering import promotion_word
from einfold.executor.free_memory import least_budget
from einfold.executor.patterns import pattern_head, write_pattern
from einfold.lazy import loading
from einfold.options import DEFAULTS, Options
from einfold.planner.dtypes import DType
from einfold.planner.order.exact import MOST_ALWAYS_EXACT
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import as_saved, tree_from_path
from einfold.planner.parse import Equation
from einfold.planner.windows import sizes_by_name

_FREE_OPTIONS = (
    "optimize",
    "order",
    "backend",
    "casting",
    "precision",
    "seed",
    "time_limit",
    "conjugate",
)
_NUMPYS_STRATEGIES = ("greedy", "optimal")


def direct_path(equation: Equation, dtype: DType | None, options: Options) -> FastPath | None:
    """A fast path for operands of any shapes and strides."""
    count, sizes = len(equation.terms), None
    if equation.groups:
        sizes = sizes_by_name(equation, options.sizes)
        options = options._replace(sizes=DEFAULTS.sizes)
    is_usual = options is DEFAULTS and dtype is None and count <= MOST_ALWAYS_EXACT
    head = _usual_head(count) if is_usual else _head(count, dtype, options)
    pattern = head and write_pattern(head, equation, sizes)
    return MethodType(_run(), pattern) if pattern else None


def first_calls_path(
    equation: Equation, dtype: DType | None, options: Options, device: int
) -> FastPath | None:
    """A path for CuPy operands of any shapes on one GPU. It declines a call that has recurred."""
    pattern = first_calls_pattern(equation, options, device)
    return open_first_calls(device).path(pattern, dtype, options.precision) if pattern else None


def first_calls_pattern(equation: Equation, options: Options, device: int) -> bytes | None:
    """None if even the first calls need an executable."""
    count = len(equation.terms)
    tree = _direct_tree(options, count, "cuda")
    if tree is None or equation.groups or options.conjugate:
        return None
    if not tree and count > MOST_ALWAYS_EXACT:
        return None  # The engine merges the many tiny steps that such networks tend to have.
    most_bytes = _most_workspace_bytes(options, get_backend("cuda", device))
    head = pattern_head(0, (), options.order, most_bytes, count, tree)
    return write_pattern(head, equation, None)


def _head(count: int, dtype: DType | None, options: Options) -> tuple[int, ...] | None:
    if (tree := _direct_tree(options, count, "cpu")) is None:
        return None
    most_bytes = _most_workspace_bytes(options, get_backend("cpu"))
    is_searched = not tree and count > MOST_ALWAYS_EXACT
    if is_searched and (options.seed, options.time_limit) != (DEFAULTS.seed, DEFAULTS.time_limit):
        return None
    if not all(0 <= position < count for position in options.conjugate):
        return None  # Binding reports it.
    if (promotion := promotion_word(dtype, options.casting)) is None:
        return None
    return pattern_head(promotion, options.conjugate, options.order, most_bytes, count, tree)


@cache
def _usual_head(count: int) -> tuple[int, ...] | None:
    return _head(count, None, DEFAULTS)


def _most_workspace_bytes(options: Options, backend: Backend) -> int:
    most_bytes = least_budget(backend)
    return min(most_bytes, UNOPTIMIZED_BYTES) if options.optimize is False else most_bytes


def _direct_tree(options: Options, count: int, backend: str) -> Tree | None:
    """What `_tree` gives, unless some option needs the engine."""
    if options is not DEFAULTS:
        usual = DEFAULTS._replace(**{name: getattr(options, name) for name in _FREE_OPTIONS})
        if options != usual or options.backend not in ("auto", backend):
            return None
    return _tree(options.optimize, count)


def _tree(strategy: object, count: int) -> Tree | None:
    """The order if it is the same for all sizes, no steps for a search, or else None."""
    if strategy == "auto" or (strategy in _NUMPYS_STRATEGIES and count < 3):
        return ((0, 1),) if count == 2 else ()
    if strategy is not False and type(strategy) is not tuple:
        return None
    try:
        tree = tree_from_path([range(count)] if strategy is False else strategy, count)
    except PathError:
        return None  # It is reported after any mistake in the operands.
    return as_saved(tree)


@cache
def _run() -> Callable[..., Any]:
    with loading():
        from einfold.executor.cpu.plan_cache import plans

    return plans.run
