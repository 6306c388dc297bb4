"""Something scarce, such as memory, that requests and jobs wait their turn for."""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from typing import Self

from einfold.errors import OverloadError

# Most requests end within this, so a wait that is longer is unlikely to end by itself.
_OVERTAKING_SECONDS = 0.5


@dataclass
class _Wait:
    amount: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    since: float = field(default_factory=monotonic)
    overtakers: set["Share"] = field(default_factory=set)
    """Those that went ahead because they fit beside this one."""


class Budget:
    """Shared on the event loop. Whoever fits goes first, so that small requests are not held up
    behind a large one, until the oldest waiter is overdue. Then room is kept for it."""

    def __init__(self, limit: str, capacity: int, light: int = 0) -> None:
        """`limit` is the name of the setting that gave `capacity`. Shares of up to `light` may
        always overtake."""
        self.limit = limit
        self.capacity = capacity
        self.used = 0
        self.waiting: dict[Share, _Wait] = {}
        self.light = light
        self._held_by_waiters = 0

    async def resize(self, share: "Share", amount: int, patience: float | None) -> None:
        if amount <= share.amount or (not self.waiting and self._fits(share, amount)):
            return self.assign(share, amount)
        wait = self.waiting[share] = _Wait(amount)
        self._held_by_waiters += share.amount
        self._grant()
        try:
            async with asyncio.timeout(patience):
                await wait.granted.wait()
        except TimeoutError:
            raise OverloadError(
                f"other work took up {self.limit} for all of max_wait_seconds={patience:g}",
                self.limit,
            ) from None
        finally:
            if share in self.waiting:
                self._end_wait(share)
                self._grant()

    def assign(self, share: "Share", amount: int) -> None:
        """For an amount that is known to fit."""
        self._hold(share, amount)
        self._grant()

    def _grant(self) -> None:
        for share, wait in list(self.waiting.items()):
            if self._fits(share, wait.amount) and self._may_go(share, wait.amount):
                self._end_wait(share)
                self._hold(share, wait.amount)
                wait.granted.set()

    def _may_go(self, share: "Share", amount: int) -> bool:
        oldest, wait = next(iter(self.waiting.items()))
        is_overdue = monotonic() - wait.since > _OVERTAKING_SECONDS
        if share is oldest or amount <= self.light or not is_overdue:
            return True
        # What would be left beside the oldest, once all who are not waiting have finished.
        spare = self.capacity - wait.amount - (self._held_by_waiters - oldest.amount)
        if spare < 0:  # It needs what other waiters hold, so those must be let finish.
            return share.amount > 0
        wait.overtakers = {each for each in wait.overtakers if each.amount}
        taken = sum(each.amount for each in wait.overtakers if each not in self.waiting)
        if amount - share.amount > spare - taken:
            return False
        wait.overtakers.add(share)
        return True

    def _fits(self, share: "Share", amount: int) -> bool:
        return self.used + amount - share.amount <= self.capacity

    def _hold(self, share: "Share", amount: int) -> None:
        self.used += amount - share.amount
        share.amount = amount

    def _end_wait(self, share: "Share") -> None:
        del self.waiting[share]
        self._held_by_waiters -= share.amount


class Share:
    """One user's part of a budget, which is given back at the end of a `with` block."""

    def __init__(self, budget: Budget, patience: float | None, owner: str = "") -> None:
        """`patience` is the most seconds to wait each time the share grows."""
        self.owner = owner
        self._budget = budget
        self._patience = patience
        self.amount = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.assign(self, 0)

    async def resize(self, amount: int) -> None:
        await self._budget.resize(self, amount, self._patience)

    def is_in_the_way(self) -> bool:
        """Whether it is more than a light share of something that another owner waits for."""
        return self.amount > self._budget.light and any(
            waiter.owner != self.owner for waiter in self._budget.waiting
        )
