"""Facts about the machine that this process runs on, and the settings that narrow them."""

import os
from contextlib import suppress
from functools import cache

import numpy as np

from einfold.executor import cgroups
from einfold.planner.cpu.machine import AVX2, AVX512, GENERIC, MOST_WORKERS, NEON, Isa

_THREAD_SETTINGS = (
    "EINFOLD_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
)
_NEEDS = {
    AVX512: ("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
    AVX2: ("AVX2", "FMA3"),
    NEON: ("ASIMD",),
}
_AVX2_CPUS = (
    "haswell",
    "broadwell",
    "skylake",
    "alderlake",
    "znver1",
    "znver2",
    "znver3",
    "x86-64-v3",
)
_USUAL_CACHE_BYTES = 2**19


def memory_bytes() -> int:
    """The size of main memory, or the part of it that a container or a batch system allows."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(group.limit for group in cgroups.memory_limits())])


@cache
def cache_bytes() -> int:
    """The size of a core's second-level cache."""
    with (
        suppress(OSError, ValueError),
        open("/sys/devices/system/cpu/cpu0/cache/index2/size") as file,
    ):
        return min(max(int(file.read().strip().removesuffix("K")) * 1024, 2**18), 2**21)
    return _USUAL_CACHE_BYTES


@cache
def is_amd() -> bool:
    with suppress(OSError), open("/proc/cpuinfo") as file:
        return "AuthenticAMD" in file.read(256)
    return False


def worker_count() -> int:
    """How many threads a call may use: the cores allowed, or fewer if a setting says so."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min(cores, _thread_limit())


@cache
def _thread_limit() -> int:
    for name in _THREAD_SETTINGS:
        outermost = os.environ.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost):
            return min(int(outermost), MOST_WORKERS)
    # A container may see every core of its host and yet have the time of only a few.
    return min([MOST_WORKERS, *cgroups.core_limits()])


@cache
def instruction_set() -> Isa:
    """The best instruction set that the processor has, and that numba's CPU settings allow."""
    present = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    allowed = {AVX512: name not in ("generic", *_AVX2_CPUS), AVX2: name != "generic"}
    if features:
        allowed = {AVX512: "+avx512f" in features, AVX2: "+avx2" in features or name in _AVX2_CPUS}
    usable = (isa for isa, needs in _NEEDS.items() if all(map(present.get, needs)))
    return next((isa for isa in usable if allowed.get(isa, True)), GENERIC)
