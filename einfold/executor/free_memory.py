"""How much memory a device has to spare now."""

from contextlib import suppress
from pathlib import Path

from einfold.executor import cgroups
from einfold.executor.backend import Backend
from einfold.executor.backends import open_gpu

# A call that needs no more is spared the cost of reading the free memory, and no budget is lower.
_LEAST_BUDGET_BYTES = 2**26
_USABLE_SHARE = 0.8  # The rest is for gaps in the allocators, and for whatever else is running.
_LARGE_SHARE = 0.25  # Up to here, what is left has room for the same blocks once more.


def least_budget(backend: Backend) -> int:
    return min(_LEAST_BUDGET_BYTES, backend.capacity // 16)


def budget(backend: Backend, needed: int, present: int = 0, coming: int = 0) -> int | None:
    """The bytes of working memory that the device can spare, or None if it has those `needed`.

    `present` counts arrays that may be on the device already, and `coming` those that are not.
    """
    least = least_budget(backend)
    if needed <= least:
        return None
    free = _free_on_host() if backend.device is None else open_gpu(backend.device).free_bytes()
    spare = max(int((min(free, backend.capacity - present) - coming) * _USABLE_SHARE), least)
    return spare if needed > spare else None


def hand_back(backend: Backend, used: int) -> None:
    """Return a GPU's unused blocks to the driver, if a call has `used` much of its memory. In a
    pool a small array could split the largest block, and the same call would not fit again."""
    if backend.device is not None and used > _LEAST_BUDGET_BYTES:
        gpu = open_gpu(backend.device)
        if used > gpu.free_bytes() * _LARGE_SHARE:
            gpu.empty_pools()


def _free_on_host() -> float:
    """The least of what the system, control groups and an address-space limit leave, on Linux."""
    free = [float("inf"), *(group.limit - group.used for group in cgroups.memory_limits())]
    with suppress(OSError, ValueError):
        free.append(_field("/proc/meminfo", "MemAvailable:") * 1024)
    with suppress(OSError, ValueError):
        most = _field("/proc/self/limits", "space")
        free.append(most - _field("/proc/self/status", "VmSize:") * 1024)
    return min(free)


def _field(path: str, name: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(name) + 1])
