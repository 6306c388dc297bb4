"""Time contenders, each in a process of its own, so that no two share threads or memory."""

import math
import multiprocessing
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders import Call, prepare, to_host
from benchmarks.suites import Case

_SECONDS_PER_ROUND = 0.05
_LEAST_CALLS, _MOST_CALLS = 3, 500
_SAMPLES = 16
_LEAST_FREE_SHARE = 0.8


class Row(NamedTuple):
    seconds: float
    """The median of a round of calls."""
    first_seconds: float
    """Preparing the call, and making it once."""
    peak_bytes: int | None
    """How far the first call raised the host's resident memory, its result included."""
    samples: list[complex]
    """Elements of the result, at places that depend only on its shape."""


class Contender:
    """A library's process. Between its turns it is stopped, so that its threads cannot spin."""

    def __init__(self, name: str, dtypes: Iterable[str], device: str, patience: float) -> None:
        self._arguments, self._patience = (name, set(dtypes), device), patience
        self._process: Any = None
        self._spawn()

    def await_set_up(self) -> None:
        self._ask("ready")

    def start(self, case: Case) -> Row | None:
        """Prepare a case and time one round of it. None if it fails or outlasts the patience."""
        if self._process is None:
            self._spawn()
        return self._ask(case)

    def again(self) -> float:
        """The seconds of another round of the same case."""
        return self._ask("again") or math.inf

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(*self._arguments, theirs))
        self._process.start()
        theirs.close()

    def _ask(self, request: Case | str) -> Any:
        if self._process is not None:
            with suppress(EOFError, OSError):
                os.kill(self._process.pid, signal.SIGCONT)
                self._pipe.send(request)
                if self._pipe.poll(self._patience):
                    reply = self._pipe.recv()
                    os.kill(self._process.pid, signal.SIGSTOP)
                    return reply
        self.close()
        return None


def operands_for(case: Case, xp: Any = np) -> list[Any]:
    """Positive random operands, scaled so that the result is near 1 however long the sums are."""
    rng = xp.random.default_rng(0)
    output = case.equation.partition("->")[2]
    log_terms = sum(math.log(size) for label, size in case.sizes.items() if label not in output)
    scale = math.exp(-log_terms / len(case.shapes))
    arrays = []
    for at, shape in enumerate(case.shapes):
        order = (case.memory_order and case.memory_order[at]) or list(range(len(shape)))
        values = (rng.random(tuple(shape[axis] for axis in order)) + 0.5) * scale
        if "complex" in case.dtype:
            values = values * xp.exp(0.2j * rng.random(values.shape))
        arrays.append(xp.asarray(values, case.dtype).transpose(np.argsort(order).tolist()))
    return arrays


def _serve(name: str, dtypes: set[str], device: str, pipe: Connection) -> None:
    xp, wait = np, lambda: None
    if device == "gpu":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        xp = __import__("cupy")
        wait = xp.cuda.runtime.deviceSynchronize
    for dtype in dtypes:  # Imports and one-time set-up are no case's cost.
        warm_up = Case("", "ab,bc->ac", [[32, 32], [32, 32]], dtype)
        prepare(name, warm_up, operands_for(warm_up, xp))()
    for thread in threading.enumerate():  # On a new machine einfold builds in the background.
        if thread.name == "einfold-link":
            thread.join()
    call = None
    while request := pipe.recv():
        try:
            if isinstance(request, Case):
                call = None  # Frees the last case's operands first.
                call, reply = _first_round(name, request, operands_for(request, xp), wait)
            else:
                reply = _round(call, wait) if request == "again" else None
        except Exception as error:  # A peer that cannot do a case just loses it.
            reply = None
            if name == "einfold":
                print(repr(error))
        if device == "gpu":
            _empty_pools(xp)
        pipe.send(reply)


def _empty_pools(cupy: Any) -> None:
    """The contenders share one card, which could not hold all their blocks of a large case."""
    if cupy.cuda.runtime.memGetInfo()[0] < _LEAST_FREE_SHARE * cupy.cuda.runtime.memGetInfo()[1]:
        cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def _first_round(
    name: str, case: Case, arrays: list[Any], wait: Callable[[], None]
) -> tuple[Call, Row]:
    resident = reset_peak_memory()
    wait()
    start = time.perf_counter()
    call = prepare(name, case, arrays)
    result = call()
    wait()
    first_seconds = time.perf_counter() - start
    peak_bytes = None if resident is None else memory_field("VmHWM") - resident

    result = to_host(result)
    places = np.random.default_rng(0).integers(result.size, size=_SAMPLES)
    samples = [complex(value) for value in result.flat[places]]
    del result
    return call, Row(_round(call, wait), first_seconds, peak_bytes, samples)


def _round(call: Call, wait: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < _LEAST_CALLS or (
        sum(times) < _SECONDS_PER_ROUND and len(times) < _MOST_CALLS
    ):
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def reset_peak_memory() -> int | None:
    """The resident bytes, from which the peak now counts. Only Linux can tell."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return memory_field("VmRSS")
    return None


def memory_field(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024
