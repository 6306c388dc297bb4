"""Letting other threads run during a long compiled call."""


def release_gil() -> None:
    """Compiled code gives up the interpreter's lock from here until it returns to Python. Taking
    the lock back can mean waiting 5 ms for a busy thread, so short calls should keep it."""
