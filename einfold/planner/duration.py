"""About how long a plan takes, from its arithmetic and the bytes that its steps move.

`python -m benchmarks.estimates` compares these estimates with measured times.
"""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from einfold.planner.cpu.machine import CYCLES_WORTH_WAKING, Machine
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.render import count_chunks

# These were fitted to timings on two cores of an AMD EPYC. Tiles reach four fifths of its clock.
_CYCLE_SECONDS = 0.5e-9
_CYCLES_PER_BYTE = 0.09
_CACHED_BYTES = 8e6  # A step that moves more goes to main memory, which costs as much again.
_MOST_STREAMING_CORES = 8  # More than these do not get more from main memory.
_EMULATED_PRODUCT = 3.5  # AVX2 has no instruction to multiply integers of 8 or of 64 bits.
_LARGEST_COUNT = 2**960  # Times are floats, which end at 2**1024.


class Speeds(NamedTuple):
    """The seconds that one core, or a whole GPU, takes for each of these things."""

    multiply_add: float
    byte: float
    """Reading or writing one byte."""
    uncached_byte: float
    """What main memory adds to that."""
    step: float
    chunk: float
    call: float
    workers: int = 1


class Duration(NamedTuple):
    seconds: float
    steps: list[float]
    """The seconds of all the runs of each step."""


def cpu_speeds(machine: Machine, dtype: DType) -> Speeds:
    cycles = machine.term_cycles * machine.parts / machine.lanes
    if dtype.kind in "iu" and dtype.itemsize in (1, 8):
        cycles *= _EMULATED_PRODUCT
    byte = _CYCLES_PER_BYTE * _CYCLE_SECONDS
    uncached = byte * max(machine.workers / _MOST_STREAMING_CORES, 1)
    return Speeds(cycles * _CYCLE_SECONDS, byte, uncached, 4e-8, 3e-6, 1.2e-6, machine.workers)


def gpu_speeds(dtype: DType) -> Speeds:
    """Those of an H100, as docs/gpu.md gives them."""
    return Speeds((4 if dtype.kind == "c" else 1) / 27e12, 1 / 2.9e12, 0, 2e-6, 2e-5, 1e-5)


def duration_of(plan: Mapping[str, Any], speeds: Speeds) -> Duration:
    """The time of one call, from `Plan.to_dict()`."""
    widths = dict(zip(plan["sliced_labels"], plan["slice_widths"]))
    nbytes = [_chunk_bytes(plan, operand, widths) for operand in plan["operands"]]
    bytes_of = dict(enumerate(nbytes)) | {x["result"]: x["result_bytes"] for x in plan["steps"]}
    steps = []
    for step in plan["steps"]:
        runs = _bounded(step["runs"])
        terms = _bounded((step["executed_multiply_adds"] + step["window_terms"]) // step["runs"])
        moved = _bounded(sum(bytes_of[tensor] for tensor in (*step["inputs"], step["result"])))
        alone = terms * speeds.multiply_add + moved * speeds.byte
        alone += moved * speeds.uncached_byte * (moved > _CACHED_BYTES)
        workers = min(1 + alone / (CYCLES_WORTH_WAKING * _CYCLE_SECONDS), speeds.workers)
        steps.append(_bounded(runs * (alone / workers + speeds.step)))
    chunks = _bounded(count_chunks(plan)) if widths else 0
    return Duration(speeds.call + chunks * speeds.chunk + sum(steps), steps)


def _chunk_bytes(
    plan: Mapping[str, Any], operand: Mapping[str, Any], widths: Mapping[str, int]
) -> int:
    """What one run of a step reads of an operand. A diagonal is read along one axis."""
    lengths = {plan["labels"][label]: n for label, n in zip(operand["axes"], operand["shape"])}
    elements: int = prod(min(n, widths.get(name, n)) for name, n in lengths.items())
    return elements * read_dtype(operand["dtype"]).itemsize


def _bounded(number: float) -> float:
    return float(min(number, _LARGEST_COUNT))
