"""How much searching is left, and the threads that do it."""

import os
import sys
from collections.abc import Callable, Sequence
from math import inf
from threading import Thread
from time import perf_counter
from typing import TypeVar
from zlib import crc32

import numpy as np

from einfold.lazy import loading
from einfold.native.store import ObjectFile
from einfold.planner.order.goal import SearchReport

_Result = TypeVar("_Result")

_COUNTED_LANES = 4  # The same on every machine, so that the result is.
_SECONDS_PER_REPORT = 0.1
_SECONDS_TO_LOAD = 0.6  # To import numba, and read the kernel from its cache.


class Budget:
    """Work is counted in nominal seconds, which stand for numbers of moves. So unless a deadline
    cuts it short, a search finds the same order at any speed and on any number of cores."""

    def __init__(
        self,
        earned: Callable[[float], float],
        time_limit: float,
        workers: int,
        report: SearchReport | None,
    ) -> None:
        """`earned` gives the nominal seconds that a contraction is worth, from log2 of its cost."""
        self._earned, self._workers, self._report = earned, workers, report
        self._began, self._time_limit = perf_counter(), time_limit
        self._spent = self._reported = 0.0
        self._timed = [1e-3, 1e-3]  # Nominal and real seconds, mostly of the last runs.
        self.log_cost = inf
        """Of the best order so far."""
        self.stop = np.zeros(1, np.uint8)
        """Set when time is up. The kernel reads it."""

    @property
    def lanes(self) -> int:
        """How many runs should go side by side."""
        return self._workers if self._on_the_clock() < self._counted() else _COUNTED_LANES

    def has_kernel(self) -> bool:
        """Wait for the annealer's kernel, for as long as there is time. On a new machine another
        process compiles it, since a compiler in this one heeds neither the clock nor Ctrl-C."""
        if "einfold.planner.order.arena" in sys.modules:
            return True
        place = f"{crc32(os.fsencode(os.environ.get('NUMBA_CACHE_DIR', ''))):x}"
        marker = ObjectFile("einfold.planner.order.arena", (place,))
        if not marker.stored() and marker.build_in_background():
            waiter = Thread(target=marker.wait_for_builder, name="einfold-numba", daemon=True)
            waiter.start()
            while waiter.is_alive() and self._seconds_left() > _SECONDS_TO_LOAD:
                waiter.join(_SECONDS_PER_REPORT)
                self._tell()
        return self._seconds_left() > _SECONDS_TO_LOAD

    def left(self) -> float:
        """Nominal seconds, over all cores."""
        return max(min(self._counted(), self._on_the_clock()), 0.0)

    def due(self, seconds: float) -> float:
        """The clock's reading by which this many nominal seconds should be done. There is no
        hurry unless the deadline is what ends the search."""
        if self._counted() <= self._on_the_clock():
            return inf
        return perf_counter() + seconds / self._rate()

    def charge(self, seconds: float, annealed: float, took: float) -> None:
        """Count work, and learn how fast this machine is from how long its annealing took."""
        self._spent += seconds
        self._timed = [self._timed[0] / 4 + annealed, self._timed[1] / 4 + took]

    def run(self, jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """Share out the jobs, while this thread keeps time and reports."""
        with loading():
            from concurrent.futures import ThreadPoolExecutor, wait  # It takes 6 ms.

        with ThreadPoolExecutor(self._workers, "einfold-order") as pool:
            try:
                waiting = futures = [pool.submit(job) for job in jobs]
                while waiting:
                    seconds = self._seconds_left()
                    self.stop[0] = seconds <= 0
                    pause = min(seconds, _SECONDS_PER_REPORT) if seconds > 0 else None
                    waiting = list(wait(waiting, pause).not_done)
                    self._tell()
                return [future.result() for future in futures]
            except BaseException:
                self.stop[0] = True
                pool.shutdown(cancel_futures=True)
                raise

    def _counted(self) -> float:
        return self._earned(self.log_cost) - self._spent

    def _on_the_clock(self) -> float:
        return self._seconds_left() * self._rate()

    def _seconds_left(self) -> float:
        return self._began + self._time_limit - perf_counter()

    def _rate(self) -> float:
        return self._workers * self._timed[0] / self._timed[1]

    def _tell(self) -> None:
        by_clock = (perf_counter() - self._began) / self._time_limit
        by_count = self._spent and self._spent / self._earned(self.log_cost)
        self._reported = min(max(self._reported, by_clock, by_count), 1.0)
        if self._report is not None:
            self._report(self._reported, self.log_cost)
