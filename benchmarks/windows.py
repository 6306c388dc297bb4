"""Race windows and semirings against SciPy, PyTorch, OpenCV and broadcasting.

python -m benchmarks.windows [--device gpu] [--only TEXT] [--plans] [--write]
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import einfold
from benchmarks.operations import Operation, operations
from benchmarks.report import duration, table, write_sections

_ROUNDS, _CALLS = 3, 5
_PAUSE = 0.03  # Seconds, in which the last contender's threads stop spinning.
_GPU_SCALE = 9
_PAGE = Path(__file__).parent.parent / "docs" / "windows.md"


def race(operation: Operation, xp: Any, wait: Callable[[], None], plans: bool) -> dict[str, float]:
    """Each contender's seconds: the median of a round of calls, in its best round."""
    rng = xp.random.default_rng(0)
    arrays = [(rng.random(shape) + 0.5).astype(operation.dtype) for shape in operation.shapes]
    tensors = list(map(torch.from_dlpack, arrays))
    contraction = einfold.compile(operation.equation, *arrays, **operation.options)
    if plans:
        print(contraction.plan)
    calls = {"einfold": partial(contraction, *arrays)}
    want = calls["einfold"]().ravel()
    for name, peer in operation.peers.items():
        if name != "opencv" or xp is np:
            calls[name] = partial(peer, *(tensors if name == "torch" else arrays))
            got = xp.from_dlpack(calls[name]()).ravel()
            assert xp.allclose(got, want, rtol=1e-3), f"{name} disagrees on {operation.name}"

    def timed(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        wait()
        return time.perf_counter() - start

    best = dict.fromkeys(calls, float("inf"))
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_PAUSE * (xp is np))
            best[name] = min(best[name], statistics.median(timed(call) for _ in range(_CALLS)))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--only", default="", help="operations whose names hold this text")
    parser.add_argument("--plans", action="store_true", help="print each plan")
    parser.add_argument("--write", action="store_true", help=f"rewrite the table in {_PAGE.name}")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "gpu"
    xp = importlib.import_module("cupy" if on_gpu else "numpy")
    ndimage = importlib.import_module("cupyx.scipy.ndimage" if on_gpu else "scipy.ndimage")
    wait = xp.cuda.runtime.deviceSynchronize if on_gpu else lambda: None
    torch.backends.cudnn.allow_tf32 = False  # Equal precision.
    torch.backends.cudnn.benchmark = True

    rows = []
    for operation in operations(xp, ndimage, _GPU_SCALE if on_gpu else 1):
        if arguments.only in operation.name:
            seconds = race(operation, xp, wait, arguments.plans)
            ours = seconds.pop("einfold")
            speeds = ", ".join(f"{name} {theirs / ours:.2f}" for name, theirs in seconds.items())
            rows.append((operation.name, duration(ours), speeds))
    text = table(("Operation", "einfold's time", "Each peer's time over einfold's"), rows)
    print(text)
    if arguments.write:
        write_sections(_PAGE, {arguments.device: text})


if __name__ == "__main__":
    main()
