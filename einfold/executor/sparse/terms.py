"""Telling a caller of work that no plan could count, before it is done.

How many entries of two sparse tensors meet is known only once they are read.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_listener: ContextVar[Callable[[int], None] | None] = ContextVar("listener", default=None)


def run_counting(
    check: Callable[[int], None], function: Callable[..., _Value], *arguments: Any
) -> _Value:
    """Call the function. `check` gets the total of the terms announced so far, and may raise."""
    total = 0

    def listen(terms: int) -> None:
        nonlocal total
        total += terms
        check(total)

    token = _listener.set(listen)
    try:
        return function(*arguments)
    finally:
        _listener.reset(token)


def announce(terms: int) -> None:
    if terms > 0 and (listen := _listener.get()):
        listen(terms)
