"""How long a kernel takes, from what it asks of each part of the GPU."""

from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.cuda.loops import WARP
from einfold.planner.cuda.types import Types


class Gpu(NamedTuple):
    """What lowering knows of a card."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    cache_bytes: int
    """The size of the second-level cache."""

    def multiplies_on_tensor_cores(self, types: Types) -> bool:
        """Whether tiles use `mma`: in TF32, and in float64 on the cards where that is quicker."""
        if not types.is_sum_product:
            return False
        if types.value.name == "float32":
            return types.tf32 and self.capability >= (8, 0)
        return types.value.real_bytes == 8 and self.capability in ((9, 0), (10, 0))

    @property
    def starts_kernels_early(self) -> bool:
        """Whether a kernel can be launched while the one that it depends on still runs."""
        return self.capability >= (9, 0)


H100 = Gpu((9, 0), 132, 227 * 1024, 50 * 2**20)

REGISTERS = 65536  # Per multiprocessor, as are the next two.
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
    """Cycles of the first-level cache."""
    shared_cycles: float
    instructions: float
    """These are counted for one thread."""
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
    cache_sector: float
    """The second-level cache's own limit, which all multiprocessors share."""
    wavefront: float
    shared_cycle: float
    instruction: float
    arithmetic: float
    block: float
    serial_instruction: float
    round_trip: float
    barrier: float
    overlap: float
    """The exponent of the norm that combines the limits: 1 adds them, infinity takes the worst."""
    hiding: float
    """The same, for those limits and the waits."""
    alone: float
    """The share of throughput that a block loses if it has a multiprocessor to itself."""


DIRECT_RATES = Rates(
    launch=0.866,
    memory_byte=1.72e-07,
    sector_read=9.35e-06,
    sector_written=0.00125,
    cache_sector=1.67e-06,
    wavefront=0.0004,
    shared_cycle=0.000608,
    instruction=4.57e-05,
    arithmetic=8.22e-06,
    block=0.0429,
    serial_instruction=0.000446,
    round_trip=0.162,
    barrier=0.0126,
    overlap=1.54,
    hiding=1.42,
    alone=0.0473,
)
TILED_RATES = Rates(
    launch=0.994,
    memory_byte=2.3e-07,
    sector_read=4.49e-05,
    sector_written=0.00142,
    cache_sector=3.11e-06,
    wavefront=0.000504,
    shared_cycle=6.45e-05,
    instruction=5.52e-05,
    arithmetic=4.87e-06,
    block=0.116,
    serial_instruction=0.00068,
    round_trip=0.0586,
    barrier=0.0122,
    overlap=1.65,
    hiding=1.89,
    alone=0.0204,
)
FUSED_RATES = Rates(
    launch=1.67,
    memory_byte=1.88e-07,
    sector_read=4.78e-05,
    sector_written=0.000901,
    cache_sector=2.79e-06,
    wavefront=0.000247,
    shared_cycle=0.000127,
    instruction=2.62e-05,
    arithmetic=4.86e-06,
    block=0.147,
    serial_instruction=0.000554,
    round_trip=0.13,
    barrier=0.0222,
    overlap=1.49,
    hiding=2.47,
    alone=0.166,
)


def microseconds(work: Work, rates: Rates, gpu: Gpu) -> float:
    """A smooth maximum of the time at each limit of throughput, and of the time spent waiting."""
    queued = divide_up(work.blocks, gpu.multiprocessors)
    resident = min(
        gpu.shared_bytes // (work.shared_bytes + 1024),
        REGISTERS // (work.registers * work.threads),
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
        work.blocks * (work.sectors_read + work.sectors_written) * rates.cache_sector,
        queued
        * (work.sectors_read * rates.sector_read + work.sectors_written * rates.sector_written),
        queued * (work.wavefronts * rates.wavefront + work.shared_cycles * rates.shared_cycle),
        queued * work.instructions * work.threads / WARP * rates.instruction,
        queued * work.arithmetic * rates.arithmetic,
        queued * rates.block,
    )
    busy = sum([limit**rates.overlap for limit in limits]) ** (1 / rates.overlap)
    # Blocks that share a multiprocessor hide each other's waits, and each other's idle units.
    together = min(max(resident, 1), queued)
    busy *= 1 + rates.alone / together
    waiting *= divide_up(queued, together)
    total: float = (busy**rates.hiding + waiting**rates.hiding) ** (1 / rates.hiding)
    return rates.launch + total


def beyond_cache(nbytes: float, gpu: Gpu) -> float:
    """The part of a kernel's traffic that goes to memory. The cache is two halves that mirror
    each other's lines, so a working set starts to spill well before the cache's nominal size."""
    return nbytes * min(max(2.0 * nbytes / gpu.cache_bytes - 0.8, 0.0), 1.0)


def copy_microseconds(nbytes: float) -> float:
    """A rough price for one more launch that streams `nbytes`: a copy, or adding partial sums."""
    return 1.8 + nbytes * 4e-7
