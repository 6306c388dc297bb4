"""What `progress=` does: nothing, a bar on standard error, or calls of the user's function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

from einfold.lazy import loading

Progress = bool | Callable[[int, int], object]
"""A callback takes how much is done and the total."""

Report = Callable[[int], object]
"""Takes how much is done."""


class State(NamedTuple):
    """How far a sliced run has come: enough for another process to finish it."""

    position: Any
    """In JSON's types. It has a version, and `"slices"` counts those that are done."""
    arrays: list[Any]
    """The result so far and the running sums, on the host. They are valid only during `save`."""


@runtime_checkable
class Resumable(Protocol):
    """A `progress=` callback through which a sliced run is saved, and taken up again."""

    def __call__(self, done: int, total: int, /) -> object: ...

    def restore(self) -> State | None:
        """A state of the same contraction of the same operands. If its loops do not suit this run,
        the run starts from the beginning."""

    def is_due(self) -> bool:
        """Whether to `save` now. It is asked at every report."""

    def save(self, state: State) -> None: ...


@contextmanager
def reporting(progress: Progress, title: str, total: int) -> Iterator[Report]:
    """A function to report with, for as long as the work lasts."""
    if callable(progress):
        yield lambda done: progress(done, total)
    elif not progress:
        yield lambda done: None
    else:
        with loading():
            from rich import console
            from rich import progress as bars

        columns = (*bars.Progress.get_default_columns(), bars.TextColumn("{task.fields[count]}"))
        with bars.Progress(*columns, console=console.Console(stderr=True)) as bar:
            # The bar counts in shares, because a total can be past the range of a float.
            task = bar.add_task(title, total=1, count=f"0/{total:,}")
            yield lambda done: bar.update(task, completed=done / total, count=f"{done:,}/{total:,}")
