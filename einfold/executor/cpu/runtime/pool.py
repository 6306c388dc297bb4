"""Worker threads, which share a program's tasks with the caller. They never touch Python.

Each worker starts on its own stretch of a stage's tasks, so it meets the same data from step to
step, and then takes whatever others have left, so a caller never waits for a worker to wake. The
result does not depend on who runs a task. One caller at a time has the workers; others work alone.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu.emit import I32, Function, Word
from einfold.executor.cpu.records import Field, Header, Job, Task, bytes_of
from einfold.executor.cpu.runtime.job import is_interrupted
from einfold.executor.cpu.runtime.team import FENV_BYTES, emit_team, forget_team, has_team
from einfold.native.words import WORD
from einfold.planner.cpu.machine import MOST_WORKERS

# After a few microseconds the thread being waited for may need this very core, so offer it.
_SPINS_BEFORE_YIELD = 200
# Some 100 µs of yielding: enough to bridge a Python loop's work between two calls.
_SPINS_BEFORE_SLEEP = _SPINS_BEFORE_YIELD + 500


class _Pool(NamedTuple):
    """The workers' shared state, all zero at first. A `_Worker` for each follows it."""

    taken: Field
    started: Field
    job: Field
    jobs_posted: Field
    inside: Field
    """How many workers may be looking at `job`."""


class _Worker(NamedTuple):
    asleep: Field
    alarm: Field
    """A lock that is held, until a caller releases it to wake the worker."""


def emit_pool(module: ir.Module) -> None:
    """`run_job(job)`, which returns 1 if a signal handler raised, and `forget_workers()`."""
    _emit_work(module)
    emit_team(module)
    _emit_worker_main(module)
    _emit_run_alone(module)
    _emit_run_job(module)

    f = Function(module, "forget_workers", 0)  # For a forked child, which has none of them.
    for field in f.fields(_Pool, _pool(f)):
        f.store(field, 0)
    forget_team(f)
    f.leave()


def _emit_work(module: ir.Module) -> None:
    """`work(job, worker)` takes tasks until none is left. Worker 0 is the caller."""
    f = Function(module, "work", 2)
    at_job, worker = f.arguments
    job = f.fields(Job, at_job)
    program = f.load(job.program)
    head = f.read(Header, program)
    first = f.variable(0)
    for _ in f.while_(lambda: first.value < head.task_count):
        tasks = program + head.tasks
        count = f.read(Task, tasks + first.value * bytes_of(Task)).stage_end - first.value
        _wait(
            f,
            lambda: (f.atomic_load(job.tasks_done) >= first.value) | f.atomic_load(job.interrupted),
            at_job,
            worker,
        )
        own = count * worker // head.workers
        # A stage of one task is left to the caller, whose cache most likely has its inputs.
        for tried in f.range(0, f.select(worker.equals(0) | (count > 1), count, 0)):
            number = first.value + (own + tried) % count
            taken = f.load(job.taken) + number * WORD
            with f.when(f.atomic_load(taken).equals(0)):
                with f.when(is_interrupted(f, at_job, worker)):
                    f.leave()
                with f.when(f.atomic("xchg", taken, 1).equals(0)):
                    f.call(f.load(job.run_task), at_job, tasks + number * bytes_of(Task), worker)
                    f.atomic("add", job.tasks_done, 1)
        first.value += count
    f.leave()


def _emit_worker_main(module: ir.Module) -> None:
    f = Function(module, "worker_main", 1)
    (worker,) = f.arguments
    pool, me = f.fields(_Pool, _pool(f)), _worker(f, worker)
    seen, spins = f.variable(0), f.variable(0)
    for _ in f.while_(lambda: 1):
        for is_news in f.either(f.atomic_load(pool.jobs_posted).differs(seen.value)):
            if is_news:
                seen.value = f.atomic_load(pool.jobs_posted)
                f.atomic("add", pool.inside, 1)
                job = f.atomic_load(pool.job)
                with (
                    f.when(job),
                    f.when(worker < f.read(Header, f.read(Job, job).program).workers),
                ):
                    f.call("fesetenv", f.read(Job, job).float_mode)
                    f.call("work", job, worker)
                f.atomic("add", pool.inside, -1)
                spins.value = 0
            else:
                _relax(f)
                spins.value += 1
                with f.when(spins.value > _SPINS_BEFORE_YIELD):
                    f.call("sched_yield")
        with f.when(spins.value > _SPINS_BEFORE_SLEEP):
            spins.value = 0
            f.atomic("xchg", me.asleep, 1)
            sleeps = f.variable(1)
            with f.when(f.atomic_load(pool.jobs_posted).differs(seen.value)):
                # Whoever clears the flag decides: if a caller did, its alarm must be taken.
                sleeps.value = f.atomic("xchg", me.asleep, 0).equals(0)
            with f.when(sleeps.value):
                f.call("PyThread_acquire_lock", f.load(me.alarm), 1)
    f.leave()


def _emit_run_alone(module: ir.Module) -> None:
    """`run_alone(job)` runs a contraction's tasks in order, and leaves the GIL as it is."""
    f = Function(module, "run_alone", 1)
    (at_job,) = f.arguments
    program = f.read(Job, at_job).program
    head = f.read(Header, program)
    _clear(f, f.fields(Job, at_job))
    for number in f.range(0, head.task_count):
        f.call("run_task", at_job, program + head.tasks + number * bytes_of(Task), 0)
    f.leave()


def _clear(f: Function, job: Job) -> None:
    for field in (job.thread_state, job.tasks_done, job.interrupted, job.next_look):
        f.store(field, 0)


def _emit_run_job(module: ir.Module) -> None:
    f = Function(module, "run_job", 1)
    (at_job,) = f.arguments
    job, pool = f.fields(Job, at_job), f.fields(_Pool, _pool(f))
    head = f.read(Header, f.load(job.program))
    with f.when(head.releases_gil.equals(0)):
        f.leave(f.call("run_alone", at_job))

    _clear(f, job)
    for number in f.range(0, head.task_count):
        f.store(f.load(job.taken) + number * WORD, 0)
    has_workers = f.variable(0)
    with f.when(head.workers > 1):
        has_workers.value = f.atomic("xchg", pool.taken, 1).equals(0)
    is_on_team = has_workers.value & has_team(f)
    with f.when(has_workers.value):
        float_mode = f.local(FENV_BYTES)
        f.call("fegetenv", float_mode)
        f.store(job.float_mode, float_mode)
    with f.when(has_workers.value & is_on_team.equals(0)):
        f.atomic("xchg", pool.job, at_job)
        f.atomic("add", pool.jobs_posted, 1)
        for number in f.range(1, head.workers):
            _rouse(f, pool, number)
    f.store(job.thread_state, f.call("PyEval_SaveThread"))
    with f.when(is_on_team):
        f.call("run_on_team", at_job)
    with f.when(is_on_team.equals(0)):
        f.call("work", at_job, 0)
    with f.when(has_workers.value):
        f.atomic("xchg", pool.job, 0)
        _wait(f, lambda: f.atomic_load(pool.inside).equals(0), at_job, 0)
        f.atomic("xchg", pool.taken, 0)
    f.call("PyEval_RestoreThread", f.load(job.thread_state))
    f.leave(f.load(job.interrupted))


def _rouse(f: Function, pool: _Pool, number: Word) -> None:
    """Start a worker or wake it. If the system refuses a thread, the others do its share."""
    worker = _worker(f, number)
    with f.when(number > f.load(pool.started)):
        f.store(pool.started, number)
        f.store(worker.asleep, 0)
        f.store(worker.alarm, f.call("PyThread_allocate_lock"))
        with f.when(f.load(worker.alarm)):
            f.call("PyThread_acquire_lock", f.load(worker.alarm), 1)
            f.call("PyThread_start_new_thread", f.address_of("worker_main"), number)
    with f.when(f.atomic("xchg", worker.asleep, 0)):
        f.call("PyThread_release_lock", f.load(worker.alarm))


def _pool(f: Function) -> Word:
    return f.shared("pool", bytes_of(_Pool) + MOST_WORKERS * bytes_of(_Worker))


def _worker(f: Function, number: Word) -> _Worker:
    return f.fields(_Worker, _pool(f) + bytes_of(_Pool) + number * bytes_of(_Worker))


def _wait(f: Function, is_over: Callable[[], Word], job: Word, worker: Word | int) -> None:
    spins = f.variable(0)
    for _ in f.while_(lambda: is_over().equals(0)):
        _relax(f)
        spins.value += 1
        with f.when(spins.value > _SPINS_BEFORE_YIELD):
            f.call("sched_yield")
            is_interrupted(f, job, worker)  # The caller must go on looking while it waits.


def _relax(f: Function) -> None:
    """Tell the core that this is a spin loop."""
    if f.module.triple.startswith("x86_64"):
        f.intrinsic("llvm.x86.sse2.pause", ir.VoidType(), [])
    elif f.module.triple.startswith(("aarch64", "arm64")):
        f.intrinsic("llvm.aarch64.isb", ir.VoidType(), [I32(15)])
