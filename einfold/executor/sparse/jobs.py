"""Running a sparse kernel on the CPU's workers."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache

from einfold.executor.cpu.loader import runtime
from einfold.executor.cpu.records import HEADER_BYTES, Header, Job, Task
from einfold.executor.host import instruction_set, worker_count
from einfold.executor.interruption import look
from einfold.lazy import loading
from einfold.native.library import LinkedCode
from einfold.native.store import ObjectFile
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CYCLES_WORTH_WAKING
from einfold.planner.dtypes import DType
from einfold.planner.semiring import Semiring

_MOST_TASK_CYCLES = 3_000_000  # Ctrl-C is seen between tasks.
_TASKS_PER_WORKER, _MOST_TASKS = 8, 4096
_TAKEN = Job._fields.index("taken")


def workers_and_tasks(cycles: int) -> tuple[int, int]:
    """How many of each suit so much work."""
    workers = min(worker_count(), 1 + cycles // CYCLES_WORTH_WAKING)
    least = workers * _TASKS_PER_WORKER if workers > 1 else 1
    return workers, min(max(cycles // _MOST_TASK_CYCLES, least), _MOST_TASKS)


def family_names(dtype: DType, semiring: Semiring) -> tuple[str, str, str]:
    """Integers wrap, so the signed kernels serve the unsigned too."""
    return instruction_set().name, dtype.name.removeprefix("u"), semiring.name


class SharedKernel:
    """The `run_task` of an object file, with `units` of work cut into tasks. `words` follow the
    program's header."""

    def __init__(
        self, code: ObjectFile, words: Sequence[int], units: int, workers: int, tasks: int
    ) -> None:
        tasks = min(tasks, units)
        self._taken = array("q", [0] * tasks)
        start = HEADER_BYTES + len(words) * WORD
        program = [*Header(start, tasks, min(workers, tasks), True, *[0] * 7), *words]
        for n in range(tasks):
            program += Task(0, 0, 0, 0, units * n // tasks, units * (n + 1) // tasks, tasks)
        self._program = (ctypes.c_int64 * len(program))(*program)
        job = Job(ctypes.addressof(self._program), _linked(code), *[0] * (len(Job._fields) - 2))
        self._job = array("q", job)

    def run(self, slots: Sequence[int]) -> int:
        """Returns what the first slot holds afterwards."""
        look()
        job = self._job + array("q", slots) + self._taken
        address, length = job.buffer_info()
        job[_TAKEN] = address + (length - len(self._taken)) * WORD
        _run_job()(address)
        return job[len(self._job)]


@cache
def _linked(code: ObjectFile) -> int:
    """A kernel takes about a tenth of a second to build, once on each machine."""
    with loading():
        return LinkedCode(code.wait()).address("run_task")


@cache
def _run_job() -> Callable[[object], int]:
    """It raises what a signal handler has raised."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(runtime().address("run_job"))
