"""Something scarce, such as memory, that requests and jobs wait their turn for."""

import asyncio
from typing import Self

from einfold.errors import OverloadError


class Budget:
    """Shared on the event loop. The oldest waiter that fits goes first, so that small requests
    are not held up behind a large one."""

    def __init__(self, limit: str, capacity: int) -> None:
        """`limit` is the name of the setting that gave `capacity`."""
        self.limit = limit
        self.capacity = capacity
        self.used = 0
        self.waiting: dict[Share, tuple[int, asyncio.Event]] = {}


class Share:
    """One user's part of a budget, which is given back at the end of a `with` block."""

    def __init__(self, budget: Budget, patience: float | None) -> None:
        """`patience` is the most seconds to wait each time the share grows."""
        self._budget = budget
        self._patience = patience
        self._amount = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._shrink(0)

    async def resize(self, amount: int) -> None:
        budget = self._budget
        if amount <= self._amount:
            self._shrink(amount)
        elif not self._try_to_hold(amount):
            granted = asyncio.Event()
            budget.waiting[self] = (amount, granted)
            try:
                await asyncio.wait_for(granted.wait(), self._patience)
            except TimeoutError:
                raise OverloadError(
                    f"other work took up {budget.limit} for all of "
                    f"max_wait_seconds={self._patience:g}",
                    budget.limit,
                ) from None
            finally:
                del budget.waiting[self]

    def _try_to_hold(self, amount: int) -> bool:
        used = self._budget.used + amount - self._amount
        if used > self._budget.capacity:
            return False
        self._budget.used, self._amount = used, amount
        return True

    def _shrink(self, amount: int) -> None:
        self._try_to_hold(amount)
        for share, (wanted, granted) in self._budget.waiting.items():
            if share._try_to_hold(wanted):
                granted.set()
