"""Stopping a call that runs on another thread, which no signal reaches."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class _Thread(threading.local):
    stop: threading.Event | None = None


_thread = _Thread()


def run_until(stop: threading.Event, function: Callable[..., _Value], *arguments: Any) -> _Value:
    """Call the function on this thread. Once `stop` is set, its next `look` raises."""
    _thread.stop = stop
    try:
        return function(*arguments)
    finally:
        _thread.stop = None


def look() -> None:
    """Raise `InterruptedError` if this thread's call is to stop. A loop over steps or chunks calls
    it on each turn, and the CPU's kernels do whenever they look for signals."""
    if _thread.stop and _thread.stop.is_set():
        raise InterruptedError
