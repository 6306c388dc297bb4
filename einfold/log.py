"""The `einfold` logging channel, which reports each cache miss, plan and compile with its time."""

import sys
from typing import Any

_DEBUG = 10
_channel: Any = None


def is_logged() -> bool:
    """Whether the channel is at level DEBUG. Importing `logging` would add 5 ms to start-up, and
    a program that has not imported it cannot have set that level."""
    global _channel
    if _channel is None:
        if "logging" not in sys.modules or not hasattr(sys.modules["logging"], "getLogger"):
            return False
        _channel = sys.modules["logging"].getLogger("einfold")
    is_enabled: bool = _channel.isEnabledFor(_DEBUG)
    return is_enabled


def log(event: str, seconds: float, subject: object) -> None:
    """Report that `event` took `seconds`. The record has both as attributes."""
    if is_logged():
        _channel.debug(
            "%s in %.3f ms: %.200r",
            event,
            seconds * 1e3,
            str(subject),
            extra={"event": event, "seconds": seconds},
        )
