"""What a cluster's worker does: it gets a problem as data, and lowers it for its own device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from uuid import uuid4

import numpy as np

from einfold.cache import MIB, cached
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array, ArrayForm, Backend
from einfold.executor.backends import choose_backend
from einfold.executor.free_memory import budget
from einfold.executor.schedules import target_of
from einfold.executor.slices.chunks import SlicedRunner
from einfold.lazy import loading
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, dense_strides
from einfold.planner.passes.slices.fit import finest_slices, fit
from einfold.planner.passes.slices.split import Limits, Sliceable, Widths, axes_of, packed, restrict

Box = tuple[tuple[int, int, int], ...]
"""For some of the sliced labels: the label, its first index, and how many indices there are."""
Tensors = Mapping[int, Array | int]
"""Arrays by number. One that is given twice, even transposed, has the first one's number."""

_RUNNERS_BYTES = 64 * MIB
_SHARE_OF_WORKER = 0.5  # Dask starts to spill at 0.6 of a worker's memory, and pauses it at 0.8.


class AbandonedError(Exception):
    """Nobody waits for the task's result any more."""


@dataclass(frozen=True, eq=False)
class RemoteProblem:
    """A problem for workers. Its arrays have an axis for each of `axes_of` their strides."""

    problem: Problem
    """The strides only name the axes. Each worker takes the real ones from the arrays it gets."""
    promoted: DType
    whole: frozenset[int]
    widths: Widths
    limits: Limits
    backend: str
    token: str = field(default_factory=lambda: uuid4().hex)
    """It stands for all the rest, so that a worker lowers once for all the copies it gets."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteProblem) and other.token == self.token

    def __hash__(self) -> int:
        return hash(self.token)


def prepare(subtrees: Sequence[RemoteProblem], operands: Tensors) -> Tensors:
    """Contract the subtrees that no slice changes. Returns their results by number."""
    return {each.problem.pairings[-1].result: contract(each, (), operands) for each in subtrees}


def contract(sent: RemoteProblem, box: Box, *sources: Tensors) -> Array:
    """The sum of the slices in a box, on the host, in the working dtype."""
    problem = sent.problem
    assert problem.result is not None
    known: dict[int, Array] = {
        number: source[array] if isinstance(array, int) else array
        for source in sources
        for number, array in source.items()
    }
    # A label that has one index loses its axis, as it does in `restrict`.
    spans = {n: slice(start, start + count) if count > 1 else start for n, start, count in box}
    arrays = [
        known[t.number][(*(spans.get(label, slice(None)) for label in axes_of(t.strides)), ...)]
        for t in problem.operands
    ]
    extents = {label: count for label, _, count in box}
    forms = tuple((ArrayForm(a.shape, a.strides, a.dtype), a.flags.aligned) for a in arrays)
    runner = _runner(sent, tuple(extents.items()), forms)
    lengths = {n: extents.get(n, problem.sizes[n]) for n in axes_of(problem.result)}
    result = np.empty(list(lengths.values()), working_dtype(problem.dtype))
    runner.run(arrays, result.squeeze(), _stop_if_abandoned)
    return result


def add_up(name: str, *terms: Array) -> Array:
    """The sum of the terms by the ufunc of this name."""
    with np.errstate(all="ignore"):
        return np.asarray(reduce(getattr(np, name), terms), terms[0].dtype)


@cached(_RUNNERS_BYTES, lambda runner, *_: runner.nbytes)
def _runner(
    sent: RemoteProblem,
    extents: tuple[tuple[int, int], ...],
    forms: tuple[tuple[ArrayForm, bool], ...],
) -> SlicedRunner:
    backend, problem = choose_backend(sent.backend, None), restrict(sent.problem, dict(extents))
    assert problem.result is not None
    tensors, buffered = [], set()
    for tensor, (form, is_aligned) in zip(problem.operands, forms):
        dtype = backend.storage_dtype(tensor.dtype)
        steps, rests = zip((0, 0), *(divmod(stride, dtype.itemsize) for stride in form.strides))
        strides = packed(tensor.strides, problem.sizes)
        is_readable = form.dtype == dtype and backend.scales_and_conjugates >= tensor.is_conjugated
        if backend.device is None and is_aligned and is_readable and not any(rests):
            strides |= dict(zip(axes_of(tensor.strides), steps[1:]))
        else:
            buffered.add(tensor.number)
        tensors.append(tensor._replace(strides=strides, dtype=dtype))

    result = dense_strides(axes_of(problem.result), problem.sizes)
    source = Sliceable(
        problem._replace(
            operands=tuple(tensors), dtype=working_dtype(problem.dtype), result=result
        ),
        sent.promoted,
        buffered=frozenset(buffered),
        buffers_result=backend.device is not None,
        whole=sent.whole,
    )
    widths = {n: width for n, width in sent.widths.items() if width < problem.sizes[n]}
    limits = sent.limits._replace(nbytes=_memory_limit(sent.limits.nbytes, backend))
    try:
        slices = fit(source, widths, limits, target_of(backend), is_pinned=True)
    except OutOfMemoryError:  # The caller has met its limit, and a copy here may add a few bytes.
        slices = min(finest_slices(source, target_of(backend)), key=lambda each: each.peak_bytes)
    return SlicedRunner(slices, backend)


def _memory_limit(given: int | None, backend: Backend) -> int | None:
    """The working memory for one task. Each of a worker's threads may be running one."""
    worker = _worker()
    room = budget(backend, backend.capacity) or backend.capacity
    if backend.device is None and worker.memory_manager.memory_limit:
        room = min(room, int(worker.memory_manager.memory_limit * _SHARE_OF_WORKER))
    share: int = room // worker.state.nthreads
    return min(share, given or share)


def _stop_if_abandoned(done: int) -> None:
    """Dask cannot interrupt a task, so the task looks between chunks."""
    worker = _worker()
    current = worker.state.tasks.get(worker.get_current_task())
    if current is None or current.state == "cancelled":
        raise AbandonedError


def _worker() -> Any:
    with loading():
        from distributed import get_worker

    return get_worker()
