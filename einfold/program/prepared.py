"""A graph that is planned for one kind of device, within the whole program's limit on memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array
from einfold.lazy import lazy, loading
from einfold.options import ByLabel
from einfold.planner.render import format_bytes
from einfold.program.costs import plans_of, tally
from einfold.program.execution import Interpreter
from einfold.program.graph import Graph
from einfold.program.planning import planned, with_defaults
from einfold.program.primitive import Machine

_EINSUMS_SHARES = (1, 2, 4, 16)  # The limit is divided by each in turn, until the whole fits.


class Prepared:
    """On a CPU its steps are fused, unless the options ask for another backend."""

    def __init__(
        self, graph: Graph, constants: Sequence[Array] | None, most_bytes: int | None = None
    ) -> None:
        """The graph has been planned. It is fused if its constants are given."""
        self.planned = self._graph = graph
        self.runs: list[Any] = []
        """The `FusedRun`s."""
        self._is_one_run = False
        if constants is not None:
            with loading():
                from einfold.program.fusion.runs import Fused, fused

            found = fused(graph, constants, most_bytes)
            if isinstance(found, Graph):
                self._graph = found
                self.runs = [x.primitive.run for x in found.steps if type(x.primitive) is Fused]
            else:
                self.runs, self._is_one_run = [found], True

    @lazy
    def peak_bytes(self) -> int:
        """Working memory beyond row-major inputs and the outputs."""
        workspace = max((run.row_major.workspace_bytes for run in self.runs), default=0)
        return workspace + (0 if self._is_one_run else tally(self._graph, False)[1])

    @property
    def fast_path(self) -> Callable[[tuple[Any, ...]], Any] | None:
        """That of its `FusedRun`, if one does everything."""
        return self.runs[0].fast_path if self._is_one_run else None

    def load(self, machine: Machine, constants: Sequence[Array]) -> Callable[..., Sequence[Array]]:
        """The function from the other inputs to the outputs."""
        if self._is_one_run:
            return self.runs[0]  # type: ignore[no-any-return]
        run = Interpreter(self._graph, machine).run
        return lambda *inputs: run([*inputs, *constants])


def prepare(graph: Graph, constants: Sequence[Array] | None, options: ByLabel) -> Prepared:
    """The constants are given for a CPU, and are None for a GPU."""
    defaults = dict(options)
    limit = defaults.pop("memory_limit", None)
    constants = constants if defaults.get("backend", "auto") in ("auto", "cpu") else None
    unlimited = planned(graph, defaults)
    if limit is None:
        return Prepared(unlimited, constants)
    least = None
    for each in _ever_smaller(with_defaults(graph, defaults), unlimited, constants, limit):
        if each.peak_bytes <= limit:
            return each
        least = min(each.peak_bytes, least or each.peak_bytes)
    raise OutOfMemoryError(
        f"the program needs {format_bytes(least or 0)} of working memory however it is cut, "
        f"which is past memory_limit={limit}"
    )


def _ever_smaller(
    graph: Graph, unlimited: Graph, constants: Sequence[Array] | None, limit: int
) -> Iterator[Prepared]:
    """The fastest plan, then more fusion, then no shared steps and slices for large einsums."""
    yield Prepared(unlimited, constants)
    if constants is not None:
        yield Prepared(unlimited, constants, limit)
    plans = plans_of(graph)
    for share in (max(limit // n, 1) for n in _EINSUMS_SHARES):
        steps = list(graph.steps)
        for at, plan in plans.items():
            einsum: Any = steps[at].primitive
            if plan.peak_bytes > share:
                options = ByLabel({**einsum.options, "memory_limit": share})
                steps[at] = steps[at]._replace(primitive=replace(einsum, options=options))
        try:
            limited = planned(graph._replace(steps=tuple(steps)), {}, rewrites=False)
            smaller = Prepared(limited, constants, limit)
            _ = smaller.peak_bytes
        except OutOfMemoryError:  # No slices make some einsum that small.
            return
        yield smaller
