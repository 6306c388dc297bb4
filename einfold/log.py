"""The `einfold` logging channel, which reports each cache miss, plan and compile with its time."""

import sys

_DEBUG = 10


def is_logged() -> bool:
    """Whether the channel is at level DEBUG. Importing `logging` would add 5 ms to start-up, and
    a program that has not imported it cannot have set that level."""
    get_logger = getattr(sys.modules.get("logging"), "getLogger", None)
    return get_logger is not None and get_logger("einfold").isEnabledFor(_DEBUG)


def log(event: str, seconds: float, subject: object) -> None:
    """Report that `event` took `seconds`. The record has both as attributes."""
    if is_logged():
        sys.modules["logging"].getLogger("einfold").debug(
            "%s in %.3f ms: %.200r",
            event,
            seconds * 1e3,
            str(subject),
            extra={"event": event, "seconds": seconds},
        )
