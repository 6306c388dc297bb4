"""How long a kernel takes, from what it asks of each part of the GPU."""

from typing import NamedTuple

from einfold.planner.cuda.loops import WARP


class Gpu(NamedTuple):
    """What lowering knows of a card."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    cache_bytes: int
    """The size of the second-level cache."""

    @property
    def has_double_tensor_cores(self) -> bool:
        """Whether `mma` in float64 exists in its 16 x 8 x 4 form and is faster than plain code."""
        return self.capability in ((9, 0), (10, 0))

    @property
    def starts_kernels_early(self) -> bool:
        """Whether a kernel can be launched while the one that it depends on still runs."""
        return self.capability >= (9, 0)


H100 = Gpu((9, 0), 132, 227 * 1024, 50 * 2**20)

_REGISTERS = 65536  # Per multiprocessor, as are the next two.
_MOST_THREADS = 2048
_MOST_BLOCKS = 32


class Work(NamedTuple):
    """The demands of one launch. All after `registers` are those of one block."""

    memory_bytes: float
    """Traffic that the second-level cache cannot serve."""
    blocks: int
    threads: int
    shared_bytes: int
    registers: int
    sectors_read: float
    sectors_written: float
    wavefronts: float
    """Cycles of the first-level cache, which is also the shared memory."""
    instructions: float
    """Per thread."""
    arithmetic: float
    """Real multiply-adds, with those in double precision outside tensor cores counted twice."""
    round_trips: float
    """Waits for memory, one after another."""
    barriers: float


class Rates(NamedTuple):
    """Microseconds per unit of `Work`. `python -m benchmarks.gpu_fit` fits them to timings."""

    launch: float
    memory_byte: float
    sector_read: float
    sector_written: float
    shared_sector: float
    """The second-level cache's own limit, which all multiprocessors share."""
    wavefront: float
    instruction: float
    arithmetic: float
    block: float
    serial_instruction: float
    round_trip: float
    barrier: float
    overlap: float
    """The exponent of the norm that combines the limits: 1 adds them, infinity takes the worst."""


DIRECT_RATES = Rates(
    1.2, 3.5e-7, 4e-4, 6e-4, 6e-6, 6e-4, 1.6e-4, 4.6e-6, 0.05, 2e-3, 0.35, 0.03, 2.5
)
TILED_RATES = Rates(
    1.5, 3.5e-7, 4e-4, 6e-4, 6e-6, 6e-4, 1.6e-4, 4.8e-6, 0.05, 2e-3, 0.45, 0.03, 2.5
)


def microseconds(work: Work, rates: Rates, gpu: Gpu) -> float:
    """A smooth maximum of the time at each limit of throughput, and of the time spent waiting."""
    queued = -(-work.blocks // gpu.multiprocessors)
    resident = min(
        gpu.shared_bytes // (work.shared_bytes + 1024),
        _REGISTERS // (work.registers * work.threads),
        _MOST_THREADS // work.threads,
        _MOST_BLOCKS,
    )
    waiting = (
        work.round_trips * rates.round_trip
        + work.instructions * rates.serial_instruction
        + work.barriers * rates.barrier
    )
    limits = (
        work.memory_bytes * rates.memory_byte,
        work.blocks * (work.sectors_read + work.sectors_written) * rates.shared_sector,
        queued
        * (work.sectors_read * rates.sector_read + work.sectors_written * rates.sector_written),
        queued * work.wavefronts * rates.wavefront,
        queued * work.instructions * work.threads / WARP * rates.instruction,
        queued * work.arithmetic * rates.arithmetic,
        queued * rates.block,
        -(-queued // max(resident, 1)) * waiting,
    )
    total: float = sum([limit**rates.overlap for limit in limits]) ** (1 / rates.overlap)
    return rates.launch + total


def beyond_cache(nbytes: float, gpu: Gpu) -> float:
    """The part of a kernel's traffic that goes to memory. The cache is two halves that mirror
    each other's lines, so a working set starts to spill well before the cache's nominal size."""
    return nbytes * min(max(2.0 * nbytes / gpu.cache_bytes - 0.8, 0.0), 1.0)


def pass_microseconds(nbytes: float) -> float:
    """A rough price for one more launch that streams `nbytes`: a copy, or adding partial sums."""
    return 1.8 + nbytes * 4e-7
