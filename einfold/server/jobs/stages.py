"""A program as stages: runs of consecutive steps, between which a job reports and saves its values.

A stage is a graph of its own. Views do not cross from one to the next, since a broadcast one would
have to be stored whole. Each stage makes the views that it needs from the values behind them.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from einfold.program.costs import tally
from einfold.program.graph import Graph, GraphStep
from einfold.program.primitives.einsum import Einsum
from einfold.server.programs import ProgramCost

_STAGES = 100  # One for each per cent, within these bounds on a stage's multiply-adds.
_LEAST_WORK = 2**26  # Milliseconds, which hide the cost of starting a stage.
_MOST_WORK = 2**33  # Seconds, even for the slowest dtypes.
_WORK_PER_BYTE = 100  # Multiply-adds that take twice as long as storing a byte and reading it back.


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
    """Stages that add at most `spare_bytes`, or else the whole program as one."""
    stages = _stages(cost, spare_bytes, has_cluster)
    is_whole = len(stages) < 2 and not any(stage.is_watched for stage in stages)
    for_cuts = 0 if is_whole else max(_peak_bytes(cost, stages) - cost.peak_bytes, 0)
    if for_cuts > spare_bytes:
        return Staged([Stage(len(cost.graph.forms), cost.multiply_adds)], 0, 0)
    is_long = any(stage.is_watched and stage.work >= _MOST_WORK for stage in stages)
    wanted = is_long * (cost.peak_bytes + for_cuts + sum(form.nbytes for form in cost.outputs))
    headroom = min(wanted, (spare_bytes - for_cuts) // 2)  # Other work needs some too.
    return Staged(stages, headroom, for_cuts + headroom)


def _stages(cost: ProgramCost, spare_bytes: int, has_cluster: bool) -> list[Stage]:
    """A cut stores the values that cross it, which fusion may have spared the whole program. So it
    is made only where those are no more than that holds anyway, or are cheap beside the work."""
    graph, work = cost.graph, [*cost.work, 0]
    first, count, crossing = len(graph.inputs), len(graph.steps), _bytes_crossing(graph)
    held = cost.peak_bytes + sum(form.nbytes for form in cost.outputs)
    share = min(max(cost.multiply_adds // _STAGES, _LEAST_WORK), _MOST_WORK)

    def is_watched(at: int) -> bool:
        primitive = graph.steps[at].primitive
        if not isinstance(primitive, Einsum) or primitive.may_be_view:
            return False
        if primitive.is_limited:
            return has_cluster or work[at] >= _LEAST_WORK
        return work[at] >= _MOST_WORK

    watched = set(filter(is_watched, range(count)))
    stages, start, pending = [], 0, 0
    for stop in range(1, count + 1):
        pending += work[stop - 1]
        is_wanted = pending >= share or stop in watched or stop - 1 in watched
        affordable = max(held, (pending + work[stop] * (stop in watched)) // _WORK_PER_BYTE)
        if stop == count or (is_wanted and crossing[stop] <= min(affordable, spare_bytes // 2)):
            stages.append(Stage(first + stop, pending, stop - start == 1 and start in watched))
            start, pending = stop, 0
    return stages


def _peak_bytes(cost: ProgramCost, stages: Sequence[Stage]) -> int:
    """The working memory of the program in stages. Each holds all its inputs to its end."""
    graph, peak = cost.graph, 0
    first, uses, crossing = len(graph.inputs), last_uses(graph), _bytes_crossing(graph)
    start = first
    for stop, _, is_watched in stages:
        is_last = stop == len(uses) and not is_watched
        part, _ = part_of(
            graph, start, graph.outputs if is_last else kept(graph, uses, start, stop)
        )
        if is_watched:
            own = tally(part)[1]
        else:
            own = cost.fusion.prepared(part).peak_bytes
            own += 0 if is_last else sum(form.nbytes for form in part.results)
        peak, start = max(peak, crossing[start - first] + own), stop
    return peak


def kept(graph: Graph, uses: Sequence[int], start: int, stop: int) -> list[int]:
    """The values that a stage makes for later ones, given `last_uses`."""
    return [n for n in range(start, stop) if uses[n] >= stop and not _is_view(graph, n)]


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


def part_of(graph: Graph, start: int, outputs: Sequence[int]) -> tuple[Graph, list[int]]:
    """The graph that makes `outputs` from values before `start`, and those values' numbers."""
    first, made, given = len(graph.inputs), set[int](), set[int]()
    pending = list(outputs)
    for number in pending:  # It grows as it is read.
        if number < start and not _is_view(graph, number):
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


def _is_view(graph: Graph, number: int) -> bool:
    at = number - len(graph.inputs)
    return at >= 0 and graph.steps[at].primitive.may_be_view


def _bytes_crossing(graph: Graph) -> list[int]:
    """For each count of steps, the bytes that those have made and that later ones need."""
    first, uses = len(graph.inputs), last_uses(graph)
    change: Counter[int] = Counter()
    for number, step in enumerate(graph.steps, first):
        if not step.primitive.may_be_view and uses[number]:
            change[number + 1] += step.form.nbytes
            change[uses[number] + 1] -= step.form.nbytes
    return list(accumulate(change[first + count] for count in range(len(graph.steps) + 1)))
