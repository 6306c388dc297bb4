"""Running a job on another library's OpenMP threads, in place of einfold's own workers.

Those threads spin for milliseconds after each of that library's operations. In a program that
alternates between the two, they would take half of the cores from einfold's workers.
"""

from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.records import Field, Header, Job, bytes_of

FENV_BYTES = 64  # At least any system's `fenv_t`.


class _Team(NamedTuple):
    """`executor.cpu.team` writes it."""

    parallel: Field
    """The address of `GOMP_parallel`, or 0."""
    thread_number: Field
    """That of `omp_get_thread_num`."""
    caller: Field
    """The thread whose jobs go to the team."""
    size: Field


def emit_team(module: ir.Module) -> None:
    """`team_record()` gives its address, and `run_on_team(job)` does `work` on all its threads."""
    f = Function(module, "team_record", 0)
    f.leave(_record(f))

    f = Function(module, "team_member", 1)
    job = f.read(Job, f.arguments[0])
    worker = f.call(f.read(_Team, _record(f)).thread_number) & 0xFFFFFFFF
    with f.when(worker < f.read(Header, job.program).workers):
        f.call("fegetenv", own_mode := f.local(FENV_BYTES))
        f.call("fesetenv", job.float_mode)
        f.call("work", f.arguments[0], worker)
        f.call("fesetenv", own_mode)
    f.leave()

    # Even a small job starts the whole team, because OpenMP ends the threads that it leaves out.
    f = Function(module, "run_on_team", 1)
    team = f.read(_Team, _record(f))
    f.call(team.parallel, f.address_of("team_member"), f.arguments[0], team.size, 0)
    f.leave()


def has_team(f: Function) -> Word:
    """Whether the calling thread's job should go there."""
    team = f.read(_Team, _record(f))
    is_caller = team.caller.equals(f.call("PyThread_get_thread_ident"))
    return f.select(team.parallel, is_caller, 0)


def forget_team(f: Function) -> None:
    """In a forked child OpenMP would wait for ever for the parent's threads."""
    f.store(f.fields(_Team, _record(f)).parallel, 0)


def _record(f: Function) -> Word:
    return f.shared("team", bytes_of(_Team))
