"""What the passes know of a device, and how they lower any problem for it."""

from collections.abc import Callable
from typing import NamedTuple

from einfold.lazy import loading
from einfold.planner.lowering import Problem, Rescaling, Schedule


class Target(NamedTuple):
    lower_plain: Callable[[Problem], Schedule]
    """The backend's own lowering, which knows no windows."""
    is_gpu: bool
    join: Callable[[Schedule], Schedule] | None = None
    """Turns a list of commands into the backend's own kind of code, where it can."""
    scales: bool = False
    """Whether its own lowering takes a problem that `is_scaled`."""
    lower_rescaling: Callable[[Problem, Rescaling], Schedule] | None = None
    """Its own lowering again, if that can rescale tensors between the steps."""

    def needs_commands(self, problem: Problem) -> bool:
        has_windows = any(pairing.windowing for pairing in problem.pairings)
        return has_windows or (problem.is_scaled and not self.scales)

    def rescales(self, problem: Problem) -> bool:
        return self.lower_rescaling is not None and not self.needs_commands(problem)

    def lower(self, problem: Problem) -> Schedule:
        """The schedule of a problem that may have windows or factors."""
        if not self.needs_commands(problem):
            return self.lower_plain(problem)
        with loading():
            from einfold.planner.passes.lower import lower_to_commands

        schedule = lower_to_commands(problem, self.lower_plain, self.scales)
        return self.join(schedule) if self.join and not problem.is_scaled else schedule
