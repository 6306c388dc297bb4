"""Calls on bare addresses, for a library that has its own arrays, streams and allocator."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from einfold.executor.backend import ArrayForm


class LendingStream(Protocol):
    """A stream whose owner lends each call its workspace. einfold keeps none of that memory."""

    ptr: int

    def is_capturing(self) -> bool: ...

    def lend(self, nbytes: int) -> Any:
        """Memory at `ptr`. Once that is dropped, only later work on this stream may reuse it."""


class SharedWorkspace(NamedTuple):
    """A `LendingStream` that lends every call the same block, as the stages of a sliced run do."""

    ptr: int
    block: Any

    def is_capturing(self) -> bool:
        return False

    def lend(self, nbytes: int) -> Any:
        return self.block


class ByAddress(NamedTuple):
    """One call, for operands of the forms that it was planned for."""

    result: ArrayForm
    start: Callable[[LendingStream, list[int]], None]
    """It takes the operands' and the result's addresses, and may change that list. They must be
    multiples of `VECTOR_BYTES`, and their GPU must be the current one."""
    microseconds: float = 0.0
    """About how long each launch takes, if an executable could do better."""
