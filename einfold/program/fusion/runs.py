"""Cutting a graph into runs of steps that are fused, and the steps that stay between them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from einfold.cache import MIB, Cache
from einfold.engine.call import form_of
from einfold.executor.backend import Array, ArrayForm, dense_form
from einfold.executor.graphs import Fuser, GraphRunner
from einfold.lazy import lazy
from einfold.planner.form import Form
from einfold.program.execution import without_casts_for_einsums
from einfold.program.fusion.lowering import lower
from einfold.program.fusion.support import is_fusible, is_storable
from einfold.program.graph import Graph, GraphStep
from einfold.program.primitive import Machine, Primitive

_LAYOUTS_BYTES = 16 * MIB
_NO_ARRAY = Form((0,), np.dtype(bool))


class Setting(NamedTuple):
    """What a graph is fused for."""

    fuser: Fuser
    constants: Sequence[Array]
    """The graph's last inputs, on the device. A single number may have stayed on the host."""
    most_bytes: int | None = None


class FusedRun:
    """A graph that runs in one compiled call. Each set of strides gets its own plan."""

    def __init__(self, graph: Graph, setting: Setting, numbers: Sequence[int]) -> None:
        """`numbers` are its values' in the whole graph."""
        self._graph, self._setting, self.numbers = graph, setting, numbers
        given = graph.inputs[: len(graph.inputs) - len(setting.constants)]
        self._dense_forms = tuple(dense_form(*form) for form in given)
        self._paths: Cache[tuple[ArrayForm, ...], Callable[..., Any]] = Cache(_LAYOUTS_BYTES)
        self.fast_path: Callable[[tuple[Any, ...]], Any] = lambda _: None
        """From a tuple of the inputs to a tuple of the outputs, or to None unless they lie in
        memory as those of the latest call did."""

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        if (outputs := self.fast_path(inputs)) is None:
            inputs = tuple(map(self._setting.fuser.readable, inputs))
            forms = tuple(map(form_of, inputs))
            if (path := self._paths.get(forms)) is None:
                runner = self.row_major if forms == self._dense_forms else self._planned(forms)
                path = self._paths.put(forms, runner.fast_path(), 2 * runner.nbytes)
            self.fast_path, outputs = path, path(inputs)
        return outputs  # type: ignore[no-any-return]

    @lazy
    def row_major(self) -> GraphRunner:
        """The plan for row-major inputs."""
        return self._planned(self._dense_forms)

    def _planned(self, forms: Sequence[ArrayForm]) -> GraphRunner:
        fuser, constants, most_bytes = self._setting
        return fuser.plan(lower(self._graph, forms, constants, fuser), most_bytes)


@dataclass(frozen=True)
class Fused(Primitive, is_abstract=True):
    """A step whose value is the tuple of a run's outputs."""

    run: FusedRun
    passed_on_bytes: int
    """Of those outputs that are not also the whole graph's."""

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        return 0, self.passed_on_bytes

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return self.run


@dataclass(frozen=True)
class Pick(Primitive, is_abstract=True):
    position: int

    def evaluate(self, machine: Machine, outputs: Form) -> Callable[..., Array]:
        return itemgetter(self.position)


def fused(graph: Graph, setting: Setting) -> Graph | FusedRun:
    """One run if that can do everything, or else a graph with the same inputs and `Fused` steps."""
    graph = without_casts_for_einsums(graph)
    forms, count, fusible = (
        graph.forms,
        len(graph.inputs),
        cache(partial(is_fusible, setting.fuser)),
    )
    steps = {n: graph.steps[n - count] for n in _ancestry(graph, graph.outputs, lambda _: True)}
    inside = {
        n for n, x in steps.items() if fusible(x.primitive, x.form, *(forms[k] for k in x.operands))
    }
    known = dict(enumerate(setting.constants, count - len(setting.constants)))
    if len(inside) == len(steps) and all(map(is_storable, graph.inputs)):
        return _run_of(graph, range(count), list(steps), graph.outputs, known, setting)

    # A view is free, so each run and each other step takes its own of what it reads.
    views = {n for n in inside if steps[n].primitive.may_be_view}
    stages = _stages(steps, inside - views, views)
    roots = {n: n for n in range(len(forms))}
    for number in sorted(views):
        roots[number] = roots[steps[number].operands[0]]
    stage_of = {n: at for at, stage in enumerate(stages) for n in stage}
    final = {roots[n] for n in graph.outputs}
    passed_on = final | {
        roots[k]
        for n in stage_of
        for k in steps[n].operands
        if stage_of.get(roots[k]) != stage_of[n]
    }
    made: list[GraphStep] = []
    places = {n: n for n in range(count)}

    def append(primitive: Primitive, operands: Sequence[int], form: Form) -> int:
        made.append(GraphStep(primitive, tuple(places[n] for n in operands), form))
        return count + len(made) - 1

    def provide(numbers: Sequence[int]) -> None:
        for number in _ancestry(graph, numbers, lambda n: n not in places):
            places[number] = append(*steps[number])

    for stage in stages:
        if stage[0] not in inside:
            provide(stage)
            continue
        own = _ancestry(graph, stage, lambda n, among=set(stage): n in views or n in among)  # type: ignore[misc]
        read = {k for n in own for k in steps[n].operands}.difference(own)
        outputs = [n for n in stage if n in passed_on]
        given = sorted(read - known.keys())
        run = _run_of(graph, [*given, *sorted(read & known.keys())], own, outputs, known, setting)
        nbytes = sum(forms[n].nbytes for n in outputs if n not in final)
        places[-1] = append(Fused(run, nbytes), given, _NO_ARRAY)
        places |= {n: append(Pick(at), [-1], forms[n]) for at, n in enumerate(outputs)}
    provide(graph.outputs)
    return Graph(graph.inputs, tuple(made), tuple(places[n] for n in graph.outputs))


def _stages(
    steps: Mapping[int, GraphStep], inside: Collection[int], views: Collection[int]
) -> list[list[int]]:
    """Each is a run, or one other step. That goes before the open run unless it needs it."""
    stages: list[list[int]] = []
    run: list[int] = []
    of_the_run: set[int] = set()
    for number, step in steps.items():
        needs_run = not of_the_run.isdisjoint(step.operands)
        if number in inside or (number in views and needs_run):
            run += [number] * (number in inside)
            of_the_run.add(number)
        elif number not in views:
            if needs_run:
                stages.append(run)
                run, of_the_run = [], set()
            stages.append([number])
    return stages + [run] * bool(run)


def _ancestry(graph: Graph, numbers: Sequence[int], admits: Callable[[int], bool]) -> list[int]:
    """These values' steps and those that they are made from, as far as it `admits` them."""
    count, found = len(graph.inputs), set()
    pending = list(numbers)
    for number in pending:  # It grows as it is read.
        if number >= count and number not in found and admits(number):
            found.add(number)
            pending += graph.steps[number - count].operands
    return sorted(found)


def _run_of(
    graph: Graph,
    inputs: Sequence[int],
    own: Sequence[int],
    outputs: Sequence[int],
    known: Mapping[int, Array],
    setting: Setting,
) -> FusedRun:
    count, numbers = len(graph.inputs), [*inputs, *own]
    places = {number: at for at, number in enumerate(numbers)}
    steps = (graph.steps[n - count] for n in own)
    part = Graph(
        tuple(graph.inputs[n] if n < count else graph.steps[n - count].form for n in inputs),
        tuple(x._replace(operands=tuple([places[n] for n in x.operands])) for x in steps),
        tuple(places[n] for n in outputs),
    )
    return FusedRun(
        part, setting._replace(constants=[known[n] for n in inputs if n in known]), numbers
    )
