"""Running a plan on random operands, to measure it."""

from dataclasses import replace
from math import prod
from time import perf_counter

import numpy as np

from einfold.errors import ShapeError
from einfold.planner.form import Form
from einfold.planner.plan import SavedOrder
from einfold.schemas.forms import HostArray, HostTensor, TensorForm
from einfold.schemas.sparse import SparseForm
from einfold.server.spec import ContractionSpec, device_for, on_device, on_host, prepare

MOST_RUNS = 1000
_ENOUGH_SECONDS = 0.25
_DISTINCT_VALUES = 1021  # Repeating them fills an operand as fast as memory allows.


def time_plan(spec: ContractionSpec, order: SavedOrder, most_runs: int) -> dict[str, float]:
    """The best time of as many runs as fit a quarter of a second, and of one at least."""
    contraction, device = prepare(spec, order), device_for(spec.options.backend)
    operands = [on_device(_random(form), device) for form in spec.forms]
    times: list[float] = []
    with np.errstate(all="ignore"):
        while len(times) < most_runs and sum(times) < _ENOUGH_SECONDS:
            start = perf_counter()
            on_host(contraction(*operands))
            times.append(perf_counter() - start)
    return {"seconds": min(times), "runs": len(times)}


def _random(form: TensorForm) -> HostTensor:
    """A sparse one has its entries spread evenly and sorted by row, and a matrix is CSR."""
    if not isinstance(form, SparseForm):
        return _random_values(form)
    rng, count = np.random.default_rng(), form.entries
    if count and not all(form.shape):
        raise ShapeError(f"a tensor of shape {form.shape} can have no entries")
    indices = [rng.integers(0, max(length, 1), count) for length in form.shape]
    indices[0].sort()
    array = form.array_of([*indices, _random_values(form.parts[-1])])
    if len(form.shape) != 2 or form.shape[0] > count:  # Pointers would outnumber the entries.
        return array
    return replace(array, entries=array.entries.compressed_along(0), format="csr")


def _random_values(form: Form) -> HostArray:
    """Values near 1. Every semiring takes them, and they make no slow subnormal numbers."""
    count = min(prod(form.shape), _DISTINCT_VALUES)
    values = np.random.default_rng().uniform(0.75, 1.5, count).astype(form.dtype)
    return np.resize(values, form.shape)
