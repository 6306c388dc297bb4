"""What the launches of the `sparse` templates in `executor/cuda/kernels` share."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from struct import pack

from einfold.executor.cuda.device import Device
from einfold.executor.cuda.launches import launcher
from einfold.executor.cuda.source import Source
from einfold.planner.arithmetic import divide_up

THREADS = 256
"""Of a block."""

Launch = Callable[[int, bytes], None]
"""It takes a stream and the kernel's packed arguments."""


@lru_cache(maxsize=256)
def launch_of(source: Source, threads: int, device: Device) -> Launch:
    return launcher(device.functions.get(source), divide_up(threads, THREADS), THREADS, 0, False)


def packed(words: Sequence[int]) -> bytes:
    return pack(f"{len(words)}q", *words)


def index_type(nbytes: int) -> str:
    return f"using Index = {'int' if nbytes == 4 else 'long long'};"
