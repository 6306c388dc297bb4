"""einfold's order search, for opt_einsum and the libraries that follow its protocol."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from math import inf
from operator import index
from typing import Any

from opt_einsum.paths import PathOptimizer

from einfold.engine.ordering import find_order
from einfold.errors import EquationError, ShapeError
from einfold.planner.bind import bind
from einfold.planner.dtypes import read_dtype
from einfold.planner.order.goal import Goal
from einfold.planner.order.paths import path_from_tree
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation

_DTYPE = read_dtype("float64")  # The protocol has no dtypes.


class Optimizer(PathOptimizer):  # type: ignore[misc]
    """An `optimize=` for opt_einsum, cotengra and quimb, with the options of `einfold.plan`.

    It never slices. Under a limit on size or memory, it looks for an order that fits as it is.
    """

    def __init__(self, **options: Any) -> None:
        self._options = read_options_and_strategy(options)
        self._given = options

    def __call__(
        self,
        inputs: Sequence[Collection[Hashable]],
        output: Collection[Hashable],
        size_dict: Mapping[Any, int],
        memory_limit: int | None = None,
    ) -> list[tuple[int, ...]]:
        """The path. Here `memory_limit` is opt_einsum's, which counts elements."""
        if not inputs:
            raise EquationError("a contraction needs at least one operand")
        if missing := set(output).difference(*inputs):
            raise EquationError(f"output label {missing.pop()!r} is in no operand")
        # Sets of strings come in another order in each process, so labels go by `size_dict`'s.
        numbers = {label: number for number, label in enumerate(size_dict)}
        sizes = list(map(index, size_dict.values()))
        try:
            *terms, kept = (tuple(sorted({numbers[n] for n in term})) for term in (*inputs, output))
        except KeyError as error:
            raise ShapeError(f"size_dict has no size for label {error.args[0]!r}") from None
        shapes = [tuple(sizes[label] for label in term) for term in terms]
        network = bind(Equation(tuple(terms), kept), shapes, [_DTYPE] * len(terms))

        options = self._options
        in_bytes = options.memory_limit and max(options.memory_limit // _DTYPE.itemsize, 1)
        limits = [limit for limit in (memory_limit, options.max_size, in_bytes) if limit]
        goal = Goal(
            minimize=options.minimize,
            max_size=min((int(limit) for limit in limits if 0 < limit < inf), default=None),
            whole=frozenset(range(len(network.sizes))),
            time_limit=options.time_limit,
            seed=options.seed,
        )
        return list(path_from_tree(find_order(network, options, goal).tree))

    def __repr__(self) -> str:
        return f"einfold.Optimizer({', '.join(f'{k}={v!r}' for k, v in self._given.items())})"
