"""Slices on a Dask cluster: boxes of them as tasks, and their sums as a tree."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from itertools import pairwise, product
from math import prod
from queue import SimpleQueue
from typing import Any
from uuid import uuid4

import numpy as np

from einfold.errors import ArgumentError, DeviceError
from einfold.executor.backend import Array
from einfold.executor.slices import remote
from einfold.executor.slices.remote import Box, RemoteProblem, Tensors
from einfold.executor.sums import combine
from einfold.executor.views import view_by_strides
from einfold.lazy import loading
from einfold.planner.arithmetic import divide_up
from einfold.planner.lowering import Problem, Tensor, dense_strides
from einfold.planner.passes.slices.lower import Slices
from einfold.planner.passes.slices.split import (
    Limits,
    Widths,
    axes_of,
    split,
    subproblem,
)
from einfold.progress import Report

# Enough tasks to keep every thread busy to the end and to lose little with a worker, and few enough
# that the scheduler's millisecond for each does not show.
_LEAST_TASKS_PER_THREAD, _MOST_TASKS_PER_THREAD, _TASKS_FOR_PROGRESS = 2, 16, 64
_TERMS_PER_SUM = 4  # A worker holds this many partial results to add them.
_ATTEMPTS = 4  # Dask repeats lost tasks itself, but cannot bring back operands that it has lost.
_SECONDS_FOR_A_WORKER = 60


class ClusterRunner:
    """It has the interface of `SlicedRunner`, for arrays on the host."""

    def __init__(self, slices: Slices, limits: Limits, backend: str, client: Any) -> None:
        if getattr(client, "asynchronous", False):
            raise ArgumentError("executor must be a blocking Dask client, not an asynchronous one")
        self._slices, self._client = slices, client
        source, problem = slices.source, slices.source.problem

        def remote_problem(own: Problem, widths: Widths) -> RemoteProblem:
            own = own._replace(is_scaled=False)  # Each block is scaled as it arrives.
            return RemoteProblem(own, source.promoted, source.whole, widths, limits, backend)

        known = {tensor.number: tensor for tensor in problem.operands}
        self._once = []
        for schedule in slices.once:
            root = schedule.problem.pairings[-1].result
            known[root] = Tensor(root, schedule.result, schedule.problem.dtype)
            own = subproblem(schedule.problem, schedule.problem.pairings, known)
            self._once.append(remote_problem(own._replace(result=schedule.result), {}))
        repeated = subproblem(problem, split(problem, slices.widths)[1], known)
        result = dense_strides(axes_of(slices.result), problem.sizes)
        self._repeated = remote_problem(repeated._replace(result=result), slices.widths)

    def run(
        self, operands: Sequence[Array], result: Array, report: Report, factors: Array | None = None
    ) -> None:
        with loading():
            from distributed import KilledWorker
            from distributed.client import ClosedClientError
            from distributed.comm import CommClosedError
            from distributed.core import RPCClosed

        losses = CancelledError, ClosedClientError, CommClosedError, KilledWorker, RPCClosed

        arrays = self._to_send(operands)
        run = _Run(self._client, self._blocks(self._count_threads()), result, report, factors)
        for _ in range(_ATTEMPTS):
            try:
                return run.attempt(self._repeated, self._once, arrays)
            except (*losses, remote.AbandonedError) as error:
                cause = error
                self._count_threads()
        raise DeviceError(f"the cluster lost the work {_ATTEMPTS} times: {cause}")

    def _to_send(self, operands: Sequence[Array]) -> Tensors:
        source = self._slices.source
        labelled = source.buffered | source.copied
        firsts: dict[object, int] = {}
        tensors = {}
        for (number, strides, *_), array in zip(source.problem.operands, operands):
            if number not in labelled:
                moving = {label: strides[label] for label in axes_of(strides)}
                array = view_by_strides(array, moving, source.problem.sizes)
            identity = array.ctypes.data, array.shape, array.strides, array.dtype
            first = firsts.setdefault(identity, number)
            tensors[number] = array if first == number else first
        return tensors

    def _count_threads(self) -> int:
        if self._client.status != "running":
            raise DeviceError(f"the executor's Dask client is {self._client.status}")
        try:
            self._client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
            return max(sum(self._client.nthreads().values()), 1)
        except TimeoutError:
            raise DeviceError(
                f"the cluster has had no worker for {_SECONDS_FOR_A_WORKER} seconds"
            ) from None
        except (OSError, AttributeError) as error:  # A client that is closing drops its scheduler.
            raise DeviceError(f"the cluster's scheduler cannot be reached: {error}") from None

    def _blocks(self, threads: int) -> dict[Box, list[Box]]:
        """For each block of the result, the boxes whose sum it is."""
        slices, sizes = self._slices, self._slices.source.problem.sizes
        chunks = prod([divide_up(sizes[label], width) for label, width in slices.widths.items()])
        most = max(_MOST_TASKS_PER_THREAD * threads, _TASKS_FOR_PROGRESS)
        wanted = max(min(chunks, most), _LEAST_TASKS_PER_THREAD * threads)
        # Whole chunks are shared out if there are enough of them, and otherwise single slices.
        grains = slices.widths if chunks >= wanted else dict.fromkeys(slices.widths, 1)
        spans: dict[int, list[tuple[int, int, int]]] = {}
        for label, grain in grains.items():
            size, count = sizes[label], divide_up(sizes[label], grain)
            cuts = min(count, wanted)
            edges = [min(count * at // cuts * grain, size) for at in range(cuts + 1)]
            spans[label] = [(label, start, stop - start) for start, stop in pairwise(edges)]
            wanted = divide_up(wanted, cuts)
        kept = [each for label, each in spans.items() if label in slices.result]
        summed = [each for label, each in spans.items() if label not in slices.result]
        return {block: [block + rest for rest in product(*summed)] for block in product(*kept)}


class _Run:
    """One call. The blocks of the result that have arrived outlast a failed attempt."""

    def __init__(
        self,
        client: Any,
        blocks: dict[Box, list[Box]],
        result: Array,
        report: Report,
        factors: Array | None,
    ) -> None:
        self._factors = factors
        self._client, self._blocks, self._result, self._report = client, blocks, result, report
        self._counted: set[Box] = set()
        self._slices_done = 0

    def attempt(self, sent: RemoteProblem, once: Sequence[RemoteProblem], arrays: Tensors) -> None:
        client, name = self._client, uuid4().hex
        finished: SimpleQueue[Any] = SimpleQueue()
        boxes: dict[str, Box] = {}
        totals: dict[str, Box] = {}
        keys = f"einfold-operands-{name}", f"einfold-problem-{name}"
        futures = dict(client.scatter(dict(zip(keys, (arrays, sent)))))
        try:
            operands, scattered = map(futures.get, keys)
            fixed = client.submit(remote.prepare, once, operands, key=f"einfold-once-{name}")
            for block, members in self._blocks.items():
                level = [
                    client.submit(remote.contract, scattered, box, operands, fixed, pure=False)
                    for box in members
                ]
                boxes |= {future.key: box for future, box in zip(level, members)}
                total = _add_as_a_tree(client, sent.problem.semiring.add, level)
                totals[total.key] = block
                futures |= {future.key: future for future in (*level, total)}
            del fixed, level, total
            for key in {*boxes, *totals}:
                futures[key].add_done_callback(finished.put)
            while totals:
                future = finished.get()
                if future.key in totals or future.status in ("error", "cancelled"):
                    self._deliver(sent, totals, future)
                if future.key in boxes:
                    self._count([boxes[future.key]])
                futures.pop(future.key).release()  # Its sum keeps it for as long as it is needed.
        finally:
            for future in futures.values():
                future.release()

    def _deliver(self, sent: RemoteProblem, totals: dict[str, Box], future: Any) -> None:
        value = future.result()
        block = totals.pop(future.key)
        spans = {label: slice(start, start + count) for label, start, count in block}
        index = [spans.get(label, slice(None)) for label in axes_of(sent.problem.result or {})]
        with np.errstate(all="ignore"):
            if self._factors is None:
                self._result[(*index, ...)] = value
            else:  # What Dask gives may be read-only, or a worker's own array.
                combine(self._result[(*index, ...)], np.array(value), self._factors)
        self._count(self._blocks.pop(block))

    def _count(self, boxes: Sequence[Box]) -> None:
        if fresh := [box for box in boxes if box not in self._counted]:
            self._counted.update(fresh)
            self._slices_done += sum(prod([count for _, _, count in box]) for box in fresh)
            self._report(self._slices_done)


def _add_as_a_tree(client: Any, add: str, level: list[Any]) -> Any:
    while len(level) > 1:
        groups = [level[at : at + _TERMS_PER_SUM] for at in range(0, len(level), _TERMS_PER_SUM)]
        level = [client.submit(remote.add_up, add, *group, pure=False) for group in groups]
    return level[0]
