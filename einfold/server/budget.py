"""Something scarce, such as memory, that requests and jobs wait their turn for."""

import asyncio
from collections import Counter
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
    overtakers: set["Reservation"] = field(default_factory=set)
    """The reservations that went ahead because they fit beside this one."""


class Budget:
    """A capacity that is shared on the event loop.

    Whoever fits goes first, so that small requests are not held up behind a large one. Once the
    first in line is overdue, capacity is kept for it. Owners take turns: when an owner's oldest
    waiter is served, their other waiters go to the back of the line.
    """

    def __init__(self, limit: str, capacity: int, light: int = 0) -> None:
        """`limit` names the setting that gave `capacity`. Amounts up to `light` always overtake."""
        self.limit = limit
        self.capacity = capacity
        self.used = 0
        self.waiting: dict[Reservation, _Wait] = {}
        self.light = light
        self._held_by_waiters = 0

    def has_room(self, reservation: "Reservation", amount: int) -> bool:
        """Whether the reservation can take this amount without joining the line."""
        return amount <= reservation.amount or (
            not self.waiting and self._fits(reservation, amount)
        )

    async def resize(self, reservation: "Reservation", amount: int, timeout: float | None) -> None:
        if self.has_room(reservation, amount):
            return self.assign(reservation, amount)
        wait = self.waiting[reservation] = _Wait(amount)
        self._held_by_waiters += reservation.amount
        self._grant()
        try:
            async with asyncio.timeout(timeout):
                await wait.granted.wait()
        except TimeoutError:
            raise OverloadError(
                f"other work took up {self.limit} for all of max_wait_seconds={timeout:g}",
                self.limit,
            ) from None
        finally:
            if reservation in self.waiting:
                self._end_wait(reservation)
                self._grant()

    def assign(self, reservation: "Reservation", amount: int) -> None:
        """Set a reservation to an amount that is known to fit."""
        self._hold(reservation, amount)
        self._grant()

    def _grant(self) -> None:
        while reservation := next(filter(self._may_go, self.waiting), None):
            wait = self.waiting[reservation]
            own = [each for each in self.waiting if each.owner == reservation.owner]
            self._end_wait(reservation)
            self._hold(reservation, wait.amount)
            wait.granted.set()
            if reservation is own[0]:
                self.waiting |= {each: self.waiting.pop(each) for each in own[1:]}

    def _may_go(self, reservation: "Reservation") -> bool:
        amount = self.waiting[reservation].amount
        if not self._fits(reservation, amount):
            return False
        first, wait = next(iter(self.waiting.items()))
        is_overdue = monotonic() - wait.since > _OVERTAKING_SECONDS
        if reservation is first or amount <= self.light or not is_overdue:
            return True
        # What would be left beside the first, once all who are not waiting have finished.
        spare = self.capacity - wait.amount - (self._held_by_waiters - first.amount)
        if spare < 0:  # It needs what other waiters hold, so those must be let finish.
            return reservation.amount > 0
        wait.overtakers = {each for each in wait.overtakers if each.amount}
        taken = sum(each.amount for each in wait.overtakers if each not in self.waiting)
        if amount - reservation.amount > spare - taken:
            return False
        wait.overtakers.add(reservation)
        return True

    def _fits(self, reservation: "Reservation", amount: int) -> bool:
        return self.used + amount - reservation.amount <= self.capacity

    def _hold(self, reservation: "Reservation", amount: int) -> None:
        self.used += amount - reservation.amount
        reservation.amount = amount

    def _end_wait(self, reservation: "Reservation") -> None:
        del self.waiting[reservation]
        self._held_by_waiters -= reservation.amount


class Slots(Budget):
    """Places to run in. An owner who has none gets one even when all are taken, since those may
    stay taken for minutes."""

    def __init__(self, limit: str, capacity: int) -> None:
        super().__init__(limit, capacity, light=1)
        self._held: Counter[str] = Counter()

    def _fits(self, reservation: "Reservation", amount: int) -> bool:
        return not self._held[reservation.owner] or super()._fits(reservation, amount)

    def _hold(self, reservation: "Reservation", amount: int) -> None:
        self._held[reservation.owner] += amount - reservation.amount
        super()._hold(reservation, amount)


class Reservation:
    """One user's part of a budget, which is given back at the end of a `with` block."""

    def __init__(self, budget: Budget, timeout: float | None, owner: str = "") -> None:
        """`timeout` is the most seconds to wait each time the reservation grows."""
        self.owner = owner
        self._budget = budget
        self._patience = timeout
        self.amount = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.assign(self, 0)

    def has_room(self, amount: int) -> bool:
        return self._budget.has_room(self, amount)

    async def resize(self, amount: int) -> None:
        await self._budget.resize(self, amount, self._patience)

    def blocks_another_owner(self) -> bool:
        """Whether this holds more than a light amount of a budget that another owner waits for."""
        return self.amount > self._budget.light and any(
            waiter.owner != self.owner for waiter in self._budget.waiting
        )
