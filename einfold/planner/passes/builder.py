"""A list of commands in the making, with the workspace that they share."""

from collections.abc import Callable, Sequence

from einfold.planner.dtypes import DType
from einfold.planner.lowering import Problem, Schedule
from einfold.planner.passes.commands import (
    Checkpoint,
    Command,
    CommandList,
    Contract,
    Copy,
    View,
    copy_problem,
)
from einfold.planner.passes.regions import Region
from einfold.planner.workspace import Workspace

_ALIGNMENT = 256
_ELEMENTS_WORTH_A_KERNEL = 2**16  # A smaller copy is left to the array library.


class Builder:
    """It collects the commands of one problem, in the order in which they run."""

    def __init__(
        self, problem: Problem, lower_plain: Callable[[Problem], Schedule], terms_per_report: float
    ) -> None:
        self.problem, self.lower_plain = problem, lower_plain
        self.terms_per_report = terms_per_report
        self.commands: list[Command] = []
        self.scratch: dict[int, int] = {}
        """Where in the workspace each buffer of scratch starts, in bytes."""
        self._workspace = Workspace(_ALIGNMENT)
        self._private_bytes = 0
        self._terms = self._reported = 0

    @property
    def peak_bytes(self) -> int:
        return self._workspace.size + self._private_bytes

    def contract(
        self, problem: Problem, views: Sequence[View], region: Region | None = None
    ) -> Schedule:
        """Add a plain problem. The views are its operands and then its result."""
        schedule = self.lower_plain(problem)
        self.commands.append(Contract(schedule, tuple(views[:-1]), views[-1], region))
        self.allow(schedule.peak_bytes)
        return schedule

    def copy(self, source: View, target: View) -> None:
        if source.size < _ELEMENTS_WORTH_A_KERNEL:
            self.commands.append(Copy(source, target))
        else:
            starts = [view._replace(shape=(), strides=()) for view in (source, target)]
            self.contract(copy_problem(source, target, self.problem), starts)

    def count(self, terms: int) -> None:
        """Note that the last commands add up this many terms, and report that if it is due."""
        self._terms += terms
        if self._terms - self._reported >= self.terms_per_report:
            self.commands.append(Checkpoint(self._terms))
            self._reported = self._terms

    def allow(self, nbytes: int) -> None:
        """Count memory that one command takes for itself, outside the workspace."""
        self._private_bytes = max(self._private_bytes, nbytes)

    def reserve(self, elements: int, dtype: DType) -> int:
        """The number of a new buffer of scratch."""
        buffer = len(self.problem.operands) + 1 + len(self.scratch)
        self.scratch[buffer] = self._workspace.reserve(elements * dtype.itemsize)
        return buffer

    def release(self, buffers: Sequence[int]) -> None:
        """Let later buffers take the place of those of these that are scratch."""
        for buffer in buffers:
            if buffer in self.scratch:
                self._workspace.release(self.scratch[buffer])

    def finish(self) -> CommandList:
        return CommandList(tuple(self.commands), self.scratch, self._workspace.size)
