"""A gather on bare addresses, for a call that recurs."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from einfold.planner.bind import Shape


class Memory(Protocol):
    """The arrays of some library."""

    def address(self, array: Any) -> int: ...

    def empty(self, shape: Shape, like: Any) -> Any:
        """A new array in C order, with the dtype and the device of another."""

    def stream(self) -> int:
        """The GPU's current one."""


AddressedGather = Callable[[Memory, Sequence[int], Sequence[int], Any], bool]
"""It takes the addresses of the values and the factors, those of the indices, and the result. It
returns False if an index is out of range."""
