"""Race calls that a process has never made before, beside the peers' one-shot functions.

"First" is the first call of a case's equation. "Drifting" is the median of its later calls, each on
sizes not seen before. Planning counts. Each contender has a process of its own.
"""

import argparse
import math
import multiprocessing
import random
import threading
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import operands_for
from benchmarks.report import table, write_sections
from benchmarks.suites import Case, load

_PEERS = {"numpy": "numpy", "numpy-loop": "numpy", "opt_einsum": "opt_einsum", "torch": "torch"}
_SUITES = {"apps": math.inf, "pairs": 1e7}  # With the most terms that a case may have.
_MOST_OPERANDS = 100  # On more, the peers' own orders take minutes to run.
_MOST_LOOP_TERMS = 2e7
_DRIFTS = 7


class Timing(NamedTuple):
    seconds: list[float]
    sums: list[complex]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.new_shapes", description=__doc__)
    parser.add_argument("suites", nargs="*", help="names or .jsonl files")
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    head = ["Suite", "Cases", "First call", "Its worst case", "Drifting sizes", "Their worst case"]
    text = table(head, map(_row, arguments.suites or _SUITES))
    print(text)
    if arguments.write:
        write_sections(Path(__file__).parent.parent / "docs/performance.md", {"new shapes": text})


def _row(suite: str) -> list[object]:
    cases = [
        case
        for case in load(suite)
        if len(case.shapes) <= _MOST_OPERANDS
        and math.prod(case.sizes.values()) < _SUITES.get(suite, math.inf)
    ]
    names = ["einfold", *(name for name, module in _PEERS.items() if find_spec(module))]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        timings = [pool.apply(_time_all, (name, cases)) for name in names]
    first, drifting = [], []
    for case, ours, *others in zip(cases, *timings):
        peers = list(filter(None, others))
        if not np.allclose(ours.sums, peers[0].sums, rtol=1e-3):
            raise SystemExit(f"einfold was wrong on {case.id}")
        first.append(min(peer.seconds[0] for peer in peers) / ours.seconds[0])
        if ours.seconds[1:]:
            best = min(median(peer.seconds[1:]) for peer in peers)
            drifting.append(best / median(ours.seconds[1:]))
    figures = (f(speeds) for speeds in (first, drifting) for f in (geometric_mean, min))
    return [f"`{suite}`", len(cases), *(f"{figure:.2f}" for figure in figures)]


def _drifted(case: Case) -> list[Case]:
    """The case, and then others in which each size over 3 is up to a quarter smaller."""
    rng, terms, found = random.Random(case.id), case.equation.split("->")[0].split(","), [case]
    for _ in range(10 * _DRIFTS):
        sizes = {name: rng.randint(n - n // 4, n) for name, n in sorted(case.sizes.items())}
        shapes = [
            [min(sizes[name], length) for name, length in zip(term, shape)]
            for term, shape in zip(terms, case.shapes)
        ]
        if all(shapes != [list(shape) for shape in each.shapes] for each in found):
            found.append(case._replace(shapes=shapes))
    return found[: 1 + _DRIFTS]


def _one_shot(name: str) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """A contender's function, and what makes a NumPy array its own kind."""
    library = __import__(_PEERS.get(name, name))
    if name == "torch":
        return library.einsum, library.from_dlpack
    if name == "numpy":  # Its default limit on intermediates can leave one huge loop.
        return lambda *call: np.einsum(*call, optimize=("greedy", 2**40)), np.asarray
    return library.contract if name == "opt_einsum" else library.einsum, np.asarray


def _time_all(name: str, cases: Sequence[Case]) -> list[Timing | None]:
    einsum, own_kind = _one_shot(name)

    def timed(cases: Sequence[Case]) -> Timing:
        timing = Timing([], [])
        for case in cases:
            operands = list(map(own_kind, operands_for(case)))
            start = time.perf_counter()
            result = einsum(case.equation, *operands)
            timing.seconds.append(time.perf_counter() - start)
            timing.sums.append(complex(result.sum()))
        return timing

    for side in (100, 101):  # Imports, and a new machine's builds, are no case's cost.
        dtypes = {case.dtype for case in cases}
        timed([Case("", "XY,YZ,ZW->XW", [[side, side]] * 3, dtype) for dtype in dtypes])
        for thread in threading.enumerate():
            if thread.name == "einfold-link":
                thread.join()
    return [
        None
        if name == "numpy-loop" and math.prod(case.sizes.values()) > _MOST_LOOP_TERMS
        else timed(_drifted(case))
        for case in cases
    ]


if __name__ == "__main__":
    main()
