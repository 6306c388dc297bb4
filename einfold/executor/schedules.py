"""Lowering and loading for any backend, with the passes that the backend need not know of."""

from einfold.executor.backend import Backend, Runner
from einfold.lazy import loading
from einfold.planner.lowering import Schedule
from einfold.planner.passes.target import Target


def target_of(backend: Backend) -> Target:
    """A backend may also have a `join` and a `lower_rescaling`, as `Target` describes them."""
    join, rescaling = (getattr(backend, name, None) for name in ("join", "lower_rescaling"))
    is_gpu = backend.device is not None
    return Target(backend.lower, is_gpu, join, backend.scales_and_conjugates, rescaling)


def load(schedule: Schedule, backend: Backend) -> Runner:
    """Get a schedule from `Target.lower` ready to run."""
    if not target_of(backend).needs_commands(schedule.problem):
        return backend.load(schedule)
    with loading():
        from einfold.executor.commands import load_commands

    return load_commands(schedule, backend)
