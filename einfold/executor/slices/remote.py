"""What a cluster's worker does: it gets a problem as data, and lowers it for its own device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import inf
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from einfold.cache import MIB, cached
from einfold.errors import OutOfMemoryError
from einfold.executor.backend import Array, ArrayForm, Backend
from einfold.executor.backends import choose_backend
from einfold.executor.free_memory import budget
from einfold.executor.rescaling import Exponent, normalize, shift
from einfold.executor.schedules import target_of
from einfold.executor.slices.chunks import SlicedRunner
from einfold.lazy import loading
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import axes_of, dense_strides, packed
from einfold.planner.passes.rescaling import worth_copying
from einfold.planner.passes.slices.boxes import read_windows, restrict, with_axes
from einfold.planner.passes.slices.fit import copied_whole, finest_slices, fit
from einfold.planner.passes.slices.split import Limits, Sliceable, Widths

Box = tuple[tuple[int, range], ...]
"""The indices of some of the sliced labels."""
Tensors = Mapping[int, Array | int]
"""Arrays by number. One that is given twice, even transposed, has the first one's number."""

_RUNNERS_BYTES = 64 * MIB
_SHARE_OF_WORKER = 0.5  # Dask starts to spill at 0.6 of a worker's memory, and pauses it at 0.8.


class Term(NamedTuple):
    """A task's result."""

    array: Array
    exponent: Exponent
    """The power of two that rescaling has taken out of it."""


class AbandonedError(Exception):
    """Nobody waits for the task's result any more."""


@dataclass(frozen=True, eq=False)
class RemoteProblem:
    """A problem for workers. Its arrays have an axis for each of `axes_of` their strides."""

    source: Sliceable
    """The strides only name the axes. Each worker takes the real ones from the arrays it gets."""
    widths: Widths
    limits: Limits
    backend: str
    token: str = field(default_factory=lambda: uuid4().hex)
    """It stands for all the rest, so that a worker lowers once for all the copies it gets."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteProblem) and other.token == self.token

    def __hash__(self) -> int:
        return hash(self.token)


def prepare(subtrees: Sequence[RemoteProblem], operands: Tensors) -> dict[int, Term]:
    """Contract the subtrees that no slice changes, on a Dask worker."""
    return by_number(subtrees, [contract(each, (), operands) for each in subtrees])


def by_number(subtrees: Sequence[RemoteProblem], terms: Sequence[Term]) -> dict[int, Term]:
    return {each.source.problem.pairings[-1].result: term for each, term in zip(subtrees, terms)}


def contract(sent: RemoteProblem, box: Box, *sources: Any) -> Term:
    """The sum of the slices in a box, on a Dask worker. The sources are those of `cut`."""
    return run(sent, box, *cut(sent, box, *sources), None)


def cut(
    sent: RemoteProblem, box: Box, operands: Tensors, fixed: Mapping[int, Term] = {}
) -> tuple[list[Array], Exponent]:
    """What a box reads of each of the problem's operands, and the power of two that they lack."""
    known: dict[int, Array] = {
        n: operands[array] if isinstance(array, int) else array for n, array in operands.items()
    }
    known |= {number: term.array for number, term in fixed.items()}
    # A label that has one index loses its axis, as it does in `restrict`.
    spans = {
        n: slice(x.start, x.stop) if len(x) > 1 else x.start for n, x in _spans(sent, box).items()
    }
    arrays = [
        known[t.number][(*(spans.get(label, slice(None)) for label in axes_of(t.strides)), ...)]
        for t in sent.source.problem.operands
    ]
    return arrays, sum(term.exponent for term in fixed.values())


def run(
    sent: RemoteProblem, box: Box, arrays: Sequence[Array], exponent: Exponent, threads: int | None
) -> Term:
    """The sum of the slices in a box, on the host, in the working dtype. So many `threads` share
    the device's memory, or with None those of the Dask worker that this runs on."""
    source, spans = sent.source, dict(box)
    problem = source.problem
    assert problem.result is not None
    forms = tuple((ArrayForm(a.shape, a.strides, a.dtype), a.flags.aligned) for a in arrays)
    # Boxes of one shape share their lowering, unless they differ in the padding that they meet.
    like = tuple((n, span if n in source.interiors else range(len(span))) for n, span in box)
    runner, lengths = _runner(sent, like, forms, threads), axes_of(problem.result)
    shape = [len(spans[n]) if n in spans else problem.sizes[n] for n in lengths]
    result = np.empty(shape, working_dtype(problem.dtype))
    exponent += runner.run(arrays, result.squeeze(), None if threads else _stop_if_abandoned)
    return Term(result, exponent + normalize(result) if source.is_rescaled else 0)


def add_up(sent: RemoteProblem, *terms: Term) -> Term:
    arrays, common = [term.array for term in terms], max(term.exponent for term in terms)
    with np.errstate(all="ignore"):
        for at, (array, exponent) in enumerate(terms):
            if -inf < exponent < common:
                arrays[at] = array.copy()  # It belongs to another task.
                shift(arrays[at], int(exponent - common))
        add = getattr(np, sent.source.problem.semiring.add)
        return Term(np.asarray(reduce(add, arrays), arrays[0].dtype), common)


def _spans(sent: RemoteProblem, box: Box) -> dict[int, range]:
    problem = sent.source.problem
    return with_axes(dict(box), read_windows(problem.pairings), problem.sizes)


@cached(_RUNNERS_BYTES, lambda runner, *_: runner.nbytes)
def _runner(
    sent: RemoteProblem, box: Box, forms: tuple[tuple[ArrayForm, bool], ...], threads: int | None
) -> SlicedRunner:
    backend = choose_backend(sent.backend, None)
    problem = restrict(sent.source.problem, _spans(sent, box))
    limits = sent.limits._replace(nbytes=_memory_limit(sent.limits.nbytes, backend, threads))
    wanted = worth_copying(problem) if sent.source.is_rescaled else ()
    small = copied_whole(problem, wanted, limits.nbytes)
    assert problem.result is not None
    tensors, buffered = [], set()
    for tensor, (form, is_aligned) in zip(problem.operands, forms):
        dtype = backend.storage_dtype(tensor.dtype)
        steps, rests = zip((0, 0), *(divmod(stride, dtype.itemsize) for stride in form.strides))
        strides = packed(tensor.strides, problem.sizes)
        is_readable = form.dtype == dtype and backend.scales_and_conjugates >= tensor.is_conjugated
        is_readable &= is_aligned and not any(rests) and tensor.number not in small
        if backend.device is None and is_readable:
            strides |= dict(zip(axes_of(tensor.strides), steps[1:]))
        else:
            buffered.add(tensor.number)
        tensors.append(tensor._replace(strides=strides, dtype=dtype))

    result = dense_strides(axes_of(problem.result), problem.sizes)
    source = Sliceable(
        problem._replace(
            operands=tuple(tensors), dtype=working_dtype(problem.dtype), result=result
        ),
        sent.source.promoted,
        buffered=frozenset(buffered),
        buffers_result=backend.device is not None,
        whole=sent.source.whole,
        interiors={
            label: _within(interior, dict(box).get(label, range(problem.sizes[label])))
            for label, interior in sent.source.interiors.items()
        },
        is_streamed=backend.device is not None,
        is_rescaled=sent.source.is_rescaled,
    )
    widths = {n: width for n, width in sent.widths.items() if width < problem.sizes[n]}
    try:
        slices = fit(source, widths, limits, target_of(backend), is_pinned=True)
    except OutOfMemoryError:  # The caller has met its limit, and a copy here may add a few bytes.
        slices = min(finest_slices(source, target_of(backend)), key=lambda each: each.peak_bytes)
    return SlicedRunner(slices, backend)


def _within(interior: range, span: range) -> range:
    """The part of an interior that is in a span, counted from the span's start."""
    return range(
        *(min(max(at - span.start, 0), len(span)) for at in (interior.start, interior.stop))
    )


def _memory_limit(given: int | None, backend: Backend, threads: int | None) -> int | None:
    """The working memory for one task. Each of a worker's threads may be running one."""
    room = budget(backend, backend.capacity) or backend.capacity
    if threads is None:
        worker = _worker()
        threads, most = worker.state.nthreads, worker.memory_manager.memory_limit
        if backend.device is None and most:
            room = min(room, int(most * _SHARE_OF_WORKER))
    return min(room // threads, given or room)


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
