"""Time one contender on some cases, in a process of its own, so that no two share threads."""

import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders import prepare, to_host
from benchmarks.suites import Case

_SECONDS_PER_CASE = 0.15
_LEAST_CALLS, _MOST_CALLS = 3, 500
_SAMPLES = 16


class Row(NamedTuple):
    seconds: float
    """The median of the calls after the first."""
    first_seconds: float
    """Preparing the call, and making it once."""
    peak_bytes: int | None
    """How far the first call raised the host's resident memory, its result included."""
    samples: list[complex]
    """Elements of the result, at places that depend only on its shape."""


def measure(name: str, cases: Sequence[Case], device: str, patience: float) -> dict[str, Row]:
    """The rows of the cases that the contender finished, each within `patience` seconds."""
    rows: dict[str, Row] = {}
    pending = list(cases)
    while pending:
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(name, list(pending), device, sender))
        process.start()
        sender.close()
        with suppress(EOFError):
            while pending:
                case = pending.pop(0)
                if not receiver.poll(patience):
                    break
                if row := receiver.recv():
                    rows[case.id] = row
        process.kill()
        process.join()
    return rows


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


def _serve(name: str, cases: Sequence[Case], device: str, sender: Connection) -> None:
    xp, wait = np, lambda: None
    if device == "gpu":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        xp = __import__("cupy")
        wait = xp.cuda.runtime.deviceSynchronize
    for dtype in {case.dtype for case in cases}:  # Imports and one-time set-up are no case's cost.
        warm_up = Case("", "ab,bc->ac", [[32, 32], [32, 32]], dtype)
        prepare(name, warm_up, operands_for(warm_up, xp))()
    for case in cases:
        try:
            sender.send(_time(name, case, operands_for(case, xp), wait))
        except Exception as error:  # A peer that cannot do a case just loses it.
            if name == "einfold":
                print(json.dumps({"case": case.id, "error": repr(error)}))
            sender.send(None)


def _time(name: str, case: Case, arrays: list[Any], wait: Callable[[], None]) -> Row:
    resident = _reset_peak_memory()
    wait()
    start = time.perf_counter()
    call = prepare(name, case, arrays)
    result = call()
    wait()
    first_seconds = time.perf_counter() - start
    peak_bytes = None if resident is None else _memory("VmHWM") - resident

    result = to_host(result)
    places = np.random.default_rng(0).integers(result.size, size=_SAMPLES)
    samples = [complex(value) for value in result.flat[places]]
    del result
    times: list[float] = []
    while len(times) < _LEAST_CALLS or (
        sum(times) < _SECONDS_PER_CASE and len(times) < _MOST_CALLS
    ):
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return Row(statistics.median(times), first_seconds, peak_bytes, samples)


def _reset_peak_memory() -> int | None:
    """The resident bytes, from which the peak now counts. Only Linux can tell."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return _memory("VmRSS")
    return None


def _memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024
