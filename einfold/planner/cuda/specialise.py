"""The kernel that is compiled for one step of a call that recurs: the cheapest of some dozens.

It reads and writes just what the step's general kernel does, so the rest of the launch list stays.
"""

from collections.abc import Callable, Iterator

from einfold.cache import MIB, Cache, on_release
from einfold.planner.cuda import cost, direct, fused, tiled
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.fused import Fused
from einfold.planner.cuda.general import General, is_product
from einfold.planner.cuda.nest import LoopNest
from einfold.planner.cuda.tiled import Tiled

Specialised = Direct | Tiled | Fused

_LOOP_BYTES = 512
_chosen: Cache[tuple[LoopNest, int, Gpu], Specialised] = Cache(8 * MIB)
on_release(_chosen.clear)


def specialise(
    kernel: General, gpu: Gpu, pause: Callable[[], None] = lambda: None
) -> Specialised | General:
    """This takes milliseconds, and calls `pause` after each candidate. It returns the general
    kernel if that only writes zeros, or if no candidate can split the sums as it does."""
    key = nest, splits, _ = kernel.nest, kernel.choice.splits, gpu
    if (best := _chosen.get(key)) is not None:
        return best
    least = float("inf")
    for microseconds, candidate in priced(nest, splits, gpu) if nest.sizes[3] else ():
        if microseconds < least:
            least, best = microseconds, candidate
        pause()
    return kernel if best is None else _chosen.put(key, best, _LOOP_BYTES * (4 + len(nest.loops)))


def priced(
    nest: LoopNest, splits: int, gpu: Gpu, slack: float = 1.0
) -> Iterator[tuple[float, Specialised]]:
    """Kernels with their microseconds, but for some that take `slack` times the best or more."""
    if copy := fused.transposing(nest, gpu):
        yield price(copy, gpu), copy
        return
    on_tiles: list[Specialised] = [*tiled.candidates(nest, splits, gpu)] if is_product(nest) else []
    if on_tiles and splits == 1 and fused.takes(nest):
        on_tiles += fused.candidates([nest], gpu)  # It loads its matrix once for many tiles.
    best = float("inf")
    for each in on_tiles:
        best = min(best, microseconds := price(each, gpu))
        yield microseconds, each
    for kernel in direct.candidates(nest, splits, gpu):
        if direct.least_microseconds(kernel, gpu) < slack * best:
            best = min(best, microseconds := price(kernel, gpu))
            yield microseconds, kernel


def price(kernel: Specialised | General, gpu: Gpu) -> float:
    """In microseconds."""
    match kernel:
        case Direct():
            return cost.microseconds(direct.work(kernel, gpu), cost.DIRECT_RATES, gpu)
        case Tiled():
            return cost.microseconds(tiled.work(kernel, gpu), cost.TILED_RATES, gpu)
        case Fused():
            return cost.microseconds(fused.work(kernel, gpu), cost.FUSED_RATES, gpu)
    return kernel.choice.microseconds
