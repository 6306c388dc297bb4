"""A program's stages, cut into the tasks that workers take."""

from einfold.executor.cpu.records import NEST_BYTES, Task
from einfold.planner.cpu.lower import Lowered
from einfold.planner.cpu.nest import Stage, iterations

# Some 10 ms. A worker that loses its core holds the others up by one task.
_MOST_CYCLES = 30_000_000
_LEAST_CYCLES = 60_000  # A task starts with a block that nothing has fetched or packed.
_MOST_PER_STAGE = 4096
# A task should take this many of the iterations that reuse one packed block.
_USUAL_REUSE, _LEAST_REUSE = 8, 2
_ALL = 2**60  # Iterations.


def cut_into_tasks(lowered: Lowered, nests: int) -> list[Task]:
    """`nests` is where the encoded nests of the first stage are; those of the others follow."""
    rounds: list[list[Task]] = []  # The tasks of a round may run at the same time.
    may_extend = False
    for stage in lowered.stages:
        end = nests + NEST_BYTES * len(stage.nests)
        whole = Task(nests, end, 0, 1, 0, _ALL, 0)
        if stage.is_shared and stage.waits:
            rounds.append(_shares(whole, stage, lowered.workers))
        elif stage.is_shared:
            rounds[-1].extend(_shares(whole, stage, lowered.workers))
        elif may_extend:
            rounds[-1][0] = rounds[-1][0]._replace(nests_end=end)
        else:
            rounds.append([whole])
        may_extend, nests = not stage.is_shared, end

    tasks: list[Task] = []
    for together in rounds:
        stage_end = len(tasks) + len(together)
        tasks.extend([task._replace(stage_end=stage_end) for task in together])
    return tasks


def _shares(whole: Task, stage: Stage, workers: int) -> list[Task]:
    """A stretch for each worker: long tasks first, then short ones to even out the finish."""
    tiling, is_fused = stage.nests[0].tiling, bool(stage.nests[0].pieces)
    count = stage.pieces if is_fused else iterations(tiling.kept_loops) * tiling.splits
    reuse, each = 1 if is_fused else tiling.chunk, stage.cycles / count
    most = max(int(_MOST_CYCLES / each), min(reuse, _USUAL_REUSE), count // _MOST_PER_STAGE)
    least = count if workers == 1 else max(int(_LEAST_CYCLES / each), min(reuse, _LEAST_REUSE))
    tasks: list[Task] = []
    for worker in range(workers):
        first, end = count * worker // workers, count * (worker + 1) // workers
        while first < end:
            last = min(first + max(least, min(most, (end - first) // 2)), end)
            if is_fused:
                tasks.append(whole._replace(piece=first, piece_end=last))
            else:
                tasks.append(whole._replace(iteration=first, iteration_end=last))
            first = last
    return tasks
