"""One run of a program, and how Ctrl-C or another thread stops it."""

import time

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.records import Job
from einfold.executor.cpu.runtime.objects import known_object
from einfold.native.words import WORD

# Looking for a signal takes the GIL, which another thread can withhold for 5 ms.
_NANOSECONDS_BETWEEN_LOOKS = 50_000_000


def is_interrupted(f: Function, job: Word, worker: Word | int) -> Word:
    return f.call("is_interrupted", job, worker)


def must_stop(f: Function) -> Word:
    """Whether a signal handler or `interruption.look` raises. The caller holds the GIL."""
    goes_on = f.variable(0)
    with f.when(f.call_int("PyErr_CheckSignals").equals(0)):
        goes_on.value = f.call("PyObject_CallNoArgs", known_object(f, "look"))
        f.call("Py_DecRef", goes_on.value)
    stops: Word = goes_on.value.equals(0)
    return stops


def emit_is_interrupted(module: ir.Module) -> None:
    """`is_interrupted(job, worker)`. Now and then the caller, worker 0, handles signals and
    calls `interruption.look`."""
    f = Function(module, "is_interrupted", 2)
    at_job, worker = f.arguments
    job = f.fields(Job, at_job)
    with f.when(worker.differs(0) | f.atomic_load(job.interrupted)):
        f.leave(f.atomic_load(job.interrupted))
    with f.when(f.load(job.thread_state)):
        clock = f.local(2 * WORD)
        f.call("clock_gettime", time.CLOCK_MONOTONIC, clock)
        now, due = f.load(clock) * 10**9 + f.load(clock + WORD), f.load(job.next_look)
        with f.when(now > due):
            f.store(job.next_look, now + _NANOSECONDS_BETWEEN_LOOKS)
            with f.when(due):
                f.call("PyEval_RestoreThread", f.load(job.thread_state))
                process = f.call_int("getpid")
                f.atomic("xchg", job.interrupted, must_stop(f))
                # If a handler forked, the child has lost the workers and the tasks that they held.
                with f.when(
                    f.call_int("getpid").differs(process) & f.load(job.interrupted).equals(0)
                ):
                    f.call("PyErr_SetNone", known_object(f, "interrupted_error"))
                    f.store(job.interrupted, 1)
                f.call("PyEval_SaveThread")
    f.leave(f.load(job.interrupted))
