"""Time whole programs of PySCF, quimb and TensorLy, with and without einfold under them.

Every timing is the first run in a fresh process, so it includes all of einfold's planning.
"""

import argparse
import cmath
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import einfold
from benchmarks.host_programs import PROGRAMS
from benchmarks.report import duration, table, write_sections
from einfold.executor.host import instruction_set, worker_count

_ROOT = Path(__file__).parent.parent
_BLAS_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS")
_CORES = {"avx512": "SkylakeX", "avx2": "Haswell"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hosts", description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(PROGRAMS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=2, help="the best of these counts")
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    arguments = parser.parse_args()
    os.environ["EINFOLD_NUM_THREADS"] = str(worker_count())
    head = ["Program", "Without", "With einfold", "Speed-up", "Speed-up with BLAS tuned"]
    text = table(head, [_row(name, arguments.rounds) for name in arguments.programs or PROGRAMS])
    print(text)
    if arguments.write:
        write_sections(_ROOT / "docs/integrations.md", {"programs": text})


def _row(name: str, rounds: int) -> list[str]:
    # NumPy's and SciPy's OpenBLAS threads fight each other, and PySCF's misjudges new processors.
    tuned = {"OPENBLAS_NUM_THREADS": "1"}
    if core := _CORES.get(instruction_set().name):
        tuned["OPENBLAS_CORETYPE"] = core
    runs = [(has_einfold, blas) for blas in ({}, tuned) for has_einfold in (False, True)]
    outcomes = [[_in_a_new_process(name, *run) for run in runs] for _ in range(rounds)]
    (answer, _), *others = (outcome for each in outcomes for outcome in each)
    if not all(
        cmath.isclose(answer, other, rel_tol=PROGRAMS[name].tolerance) for other, _ in others
    ):
        raise SystemExit(f"{name}: the answers differ: {outcomes}")
    theirs, ours, theirs_tuned, ours_tuned = (min(t for _, t in run) for run in zip(*outcomes))
    ratios = theirs / ours, min(theirs, theirs_tuned) / min(ours, ours_tuned)
    return [PROGRAMS[name].title, duration(theirs), duration(ours), *(f"{r:.2f}" for r in ratios)]


def _in_a_new_process(name: str, has_einfold: bool, blas: dict[str, str]) -> tuple[complex, float]:
    inherited = {key: value for key, value in os.environ.items() if key not in _BLAS_SETTINGS}
    script = f"from benchmarks.hosts import run_once; print(*run_once({name!r}, {has_einfold}))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=inherited | blas, cwd=_ROOT
    )
    *_, answer, seconds = printed.decode().split()
    return complex(answer), float(seconds)


def run_once(name: str, has_einfold: bool) -> tuple[complex, float]:
    """The program's answer, and its seconds."""
    warnings.simplefilter("ignore")  # cotengra recommends its optional libraries.
    program = PROGRAMS[name]
    if has_einfold and program.host:
        getattr(einfold.integrations, program.host).install()
    program.warm_up(has_einfold)()
    run = program.set_up(has_einfold)
    start = time.perf_counter()
    return complex(run()), time.perf_counter() - start


if __name__ == "__main__":
    main()
