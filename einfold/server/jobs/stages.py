"""A program as stages: runs of consecutive steps, between which a job reports and saves its values.

A stage is a graph of its own. Views do not cross from one to the next, since a broadcast one would
have to be stored whole. Each stage makes the views that it needs from the values behind them.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from einfold.program.graph import Graph, GraphStep
from einfold.program.primitives.einsum import Einsum
from einfold.server.programs import ProgramCost

_STAGES = 100  # One for each per cent, within these bounds on a stage's multiply-adds.
_LEAST_WORK = 2**26  # Milliseconds, which hide the cost of starting a stage.
_MOST_WORK = 2**33  # Seconds, even for the slowest dtypes.


class Stage(NamedTuple):
    """It is saved with its job, so it has only JSON's types."""

    stop: int
    """The number of the first value that a later stage makes."""
    work: int
    is_watched: bool = False
    """Whether it is one einsum that runs as a job's own would: with reports and checkpoints of its
    own, and with its slices on the cluster."""


class Staged(NamedTuple):
    stages: list[Stage]
    headroom: int
    """What a watched einsum may take beyond its plan's memory."""
    nbytes: int
    """The memory that all this adds to the program's."""


def cut_into_stages(cost: ProgramCost, spare_bytes: int, has_cluster: bool) -> Staged:
    """Stages that add at most `spare_bytes`.

    A stage holds all its inputs to its end, and may copy its outputs. So a cut costs twice the
    values that cross it. None is made where more would cross than the whole program ever holds,
    since it must have fused those away.
    """
    graph, work = cost.graph, cost.work
    first, crossing = len(graph.inputs), _bytes_crossing(graph)
    held = cost.peak_bytes + sum(form.nbytes for form in cost.outputs)
    share = min(max(sum(work) // _STAGES, _LEAST_WORK), _MOST_WORK)

    def is_watched(at: int) -> bool:
        primitive = graph.steps[at].primitive
        if not isinstance(primitive, Einsum) or primitive.may_be_view:
            return False
        if primitive.is_limited:
            return has_cluster or work[at] >= _LEAST_WORK
        return work[at] >= _MOST_WORK

    watched = set(filter(is_watched, range(len(work))))
    stages, start, pending = [], 0, 0
    for stop, step_work in enumerate(work, 1):
        pending += step_work
        is_wanted = pending >= share or stop in watched or stop - 1 in watched
        if stop == len(work) or (is_wanted and crossing[stop] <= min(held, spare_bytes // 2)):
            stages.append(Stage(first + stop, pending, stop - start == 1 and start in watched))
            start, pending = stop, 0
    for_cuts = 2 * max((crossing[stage.stop - first] for stage in stages[:-1]), default=0)
    is_useful = any(work[at] >= _MOST_WORK for at in watched)
    headroom = min(held, (spare_bytes - for_cuts) // 2) * is_useful  # Other work needs some too.
    return Staged(stages, headroom, for_cuts + headroom)


def last_uses(graph: Graph) -> list[int]:
    """For each value, the number of the last that needs it or a view of it. An output is needed
    one past the end."""
    first, end = len(graph.inputs), len(graph.forms)
    uses = [0] * end
    for number in graph.outputs:
        uses[number] = end
    for number, step in reversed(list(enumerate(graph.steps, first))):
        until = max(number, uses[number]) if step.primitive.may_be_view else number
        for operand in step.operands:
            uses[operand] = max(uses[operand], until)
    return uses


def is_view(graph: Graph, number: int) -> bool:
    at = number - len(graph.inputs)
    return at >= 0 and graph.steps[at].primitive.may_be_view


def part_of(graph: Graph, start: int, outputs: Sequence[int]) -> tuple[Graph, list[int]]:
    """The graph that makes `outputs` from values before `start`, and those values' numbers."""
    first, made, given = len(graph.inputs), set[int](), set[int]()
    pending = list(outputs)
    for number in pending:  # It grows as it is read.
        if number < start and not is_view(graph, number):
            given.add(number)
        elif number not in made:
            made.add(number)
            pending += graph.steps[number - first].operands
    inputs = sorted(given)
    new = {number: at for at, number in enumerate([*inputs, *sorted(made)])}
    steps = [
        GraphStep(primitive, tuple(map(new.__getitem__, operands)), form)
        for primitive, operands, form in (graph.steps[number - first] for number in sorted(made))
    ]
    forms = [graph.inputs[n] if n < first else graph.steps[n - first].form for n in inputs]
    return Graph(tuple(forms), tuple(steps), tuple(map(new.__getitem__, outputs))), inputs


def _bytes_crossing(graph: Graph) -> list[int]:
    """For each count of steps, the bytes that those have made and that later ones need."""
    first, uses = len(graph.inputs), last_uses(graph)
    change: Counter[int] = Counter()
    for number, step in enumerate(graph.steps, first):
        if not step.primitive.may_be_view and uses[number]:
            change[number + 1] += step.form.nbytes
            change[uses[number] + 1] -= step.form.nbytes
    return list(accumulate(change[first + count] for count in range(len(graph.steps) + 1)))
