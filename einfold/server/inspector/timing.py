"""Running a plan on random operands, to measure it."""

from math import prod
from time import perf_counter

import numpy as np

from einfold.executor.devices import move
from einfold.planner.form import Form
from einfold.planner.plan import SavedOrder
from einfold.schemas.forms import HostArray
from einfold.server.spec import ContractionSpec, device_for, on_host, prepare

MOST_RUNS = 1000
_ENOUGH_SECONDS = 0.25
_DISTINCT_VALUES = 1021  # Repeating them fills an operand as fast as memory allows.


def time_plan(spec: ContractionSpec, order: SavedOrder, most_runs: int) -> dict[str, float]:
    """The best time of as many runs as fit a quarter of a second, and of one at least."""
    contraction, device = prepare(spec, order), device_for(spec.options.backend)
    operands = [move(_random(form), device) for form in spec.forms]
    times: list[float] = []
    with np.errstate(all="ignore"):
        while len(times) < most_runs and sum(times) < _ENOUGH_SECONDS:
            start = perf_counter()
            on_host(contraction(*operands))
            times.append(perf_counter() - start)
    return {"seconds": min(times), "runs": len(times)}


def _random(form: Form) -> HostArray:
    """Values near 1. Every semiring takes them, and they make no slow subnormal numbers."""
    count = min(prod(form.shape), _DISTINCT_VALUES)
    values = np.random.default_rng().uniform(0.75, 1.5, count).astype(form.dtype)
    return np.resize(values, form.shape)
