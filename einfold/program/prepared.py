"""A graph that is planned for one kind of device, within the whole program's limit on memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array
from einfold.executor.backends import making_constants
from einfold.executor.devices import move
from einfold.executor.graphs import Fuser
from einfold.lazy import lazy
from einfold.options import ByLabel
from einfold.planner.render import format_bytes
from einfold.program.costs import plans_of, tally
from einfold.program.execution import Interpreter
from einfold.program.fusion.runs import Fused, FusedRun, Setting, fused
from einfold.program.graph import Graph
from einfold.program.planning import planned, with_defaults
from einfold.program.primitive import Machine

_EINSUMS_SHARES = (1, 2, 4, 16)  # The limit is divided by each in turn, until the whole fits.


class Prepared:
    def __init__(self, graph: Graph, setting: Setting | None) -> None:
        """The graph has been planned. Without a setting, its steps run one by one."""
        found = graph if setting is None else fused(graph, setting)
        self.planned, self._steps = graph, found if isinstance(found, Graph) else None
        self.runs: list[FusedRun] = (
            [step.primitive.run for step in found.steps if type(step.primitive) is Fused]
            if isinstance(found, Graph)
            else [found]
        )

    @lazy
    def peak_bytes(self) -> int:
        """Working memory beyond row-major inputs and the outputs."""
        workspace = max((run.row_major.workspace_bytes for run in self.runs), default=0)
        return workspace + (tally(self._steps, False)[1] if self._steps else 0)

    @property
    def fast_path(self) -> Callable[[tuple[Any, ...]], Any] | None:
        """That of its run, if one does everything."""
        return None if self._steps else self.runs[0].fast_path

    def load(self, machine: Machine, constants: Sequence[Array]) -> Callable[..., Sequence[Array]]:
        """The function from the other inputs to the outputs."""
        if self._steps is None:
            return self.runs[0]
        run = Interpreter(self._steps, machine).run
        with making_constants(machine.device if constants else None):
            constants = [move(array, machine.device) for array in constants]
        return lambda *inputs: run([*inputs, *constants])


def prepare(
    graph: Graph, constants: Sequence[Array], fuser: Fuser | None, options: ByLabel
) -> Prepared:
    """Its steps are fused, unless the options ask for another backend than the fuser's."""
    defaults = dict(options)
    limit, backend = defaults.pop("memory_limit", None), defaults.get("backend", "auto")
    setting = (
        Setting(fuser, constants) if fuser and backend in ("auto", fuser.backend.name) else None
    )
    unlimited = planned(graph, defaults)
    bound = f"memory_limit={limit}"
    if limit is None and setting is not None:
        capacity = setting.fuser.backend.capacity
        if sum(x.form.nbytes for x in unlimited.steps if not x.primitive.may_be_view) > capacity:
            limit, bound = capacity, f"the {format_bytes(capacity)} that the device has"
    if limit is None:
        return Prepared(unlimited, setting)
    least = None
    for each in _ever_smaller(with_defaults(graph, defaults), unlimited, setting, limit):
        if each.peak_bytes <= limit:
            return each
        least = min(each.peak_bytes, least or each.peak_bytes)
    raise OutOfMemoryError(
        f"the program needs {format_bytes(least or 0)} of working memory however it is cut, "
        f"which is past {bound}"
    )


def _ever_smaller(
    graph: Graph, unlimited: Graph, setting: Setting | None, limit: int
) -> Iterator[Prepared]:
    """The fastest plan, then more fusion, then no shared steps and slices for large einsums."""
    yield Prepared(unlimited, setting)
    if setting is not None:
        setting = setting._replace(most_bytes=limit)
        yield Prepared(unlimited, setting)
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
            smaller = Prepared(limited, setting)
            _ = smaller.peak_bytes
        except OutOfMemoryError:  # No slices make some einsum that small.
            return
        yield smaller
