"""Progress bars, which appear only once a transfer or a job has gone on for a while."""

import os
import sys
import threading
from time import monotonic
from typing import Any, Self

from einfold.lazy import loading

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1

_display: Any = None  # One for all threads and tasks, since a terminal can hold only one.
_lock = threading.Lock()


def _forget_parents_display() -> None:
    """A forked child has neither the thread that draws the bars nor one that held the lock."""
    global _display, _lock
    _display, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_display)


def format_clock(seconds: float) -> str:
    """A duration as hours, minutes and seconds, such as 0:02:05."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class ProgressBar:
    """One bar. `wanted` is True or False, or None to show it only on a terminal."""

    def __init__(self, wanted: bool | None) -> None:
        self._wanted = wanted
        self._shown_from = monotonic() + (0 if wanted else _QUIET_SECONDS)
        self._task: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        global _display
        if self._task is not None:
            with _lock:
                if len(_display.task_ids) == 1:
                    _display.stop()
                    _display = None
                else:
                    _display.remove_task(self._task)

    def show(self, activity: str, done: float, total: float | None, detail: str = "") -> None:
        global _display
        if self._wanted is False or monotonic() < self._shown_from:
            return
        if self._wanted is None and not (sys.stderr and sys.stderr.isatty()):
            return
        with _lock:
            if self._task is None:
                with loading():  # Rich imports more as it first draws.
                    _display = _display or _start_display()
                    self._task = _display.add_task(activity, total=total, detail=detail)
            _display.update(
                self._task, description=activity, completed=done, total=total, detail=detail
            )


def _start_display() -> Any:
    with loading():
        from rich import progress
        from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=1 / _REDRAW_SECONDS,
        redirect_stdout=False,
    )
    display.start()
    return display
