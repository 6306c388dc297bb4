"""The two kinds of `executor=`: a Dask client, and any executor of `concurrent.futures`."""

from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from itertools import count
from typing import Any
from uuid import uuid4

from einfold.errors import ArgumentError, DeviceError
from einfold.executor.host import worker_count
from einfold.executor.slices import remote
from einfold.executor.slices.remote import Box, RemoteProblem, Tensors, Term
from einfold.lazy import loading

_SECONDS_FOR_A_WORKER = 60
_TERMS_PER_SUM = 4  # A worker holds this many partial results to add them.


class Workers:
    """An executor of `concurrent.futures`. Each task takes along what it reads of the operands."""

    keeps_results = False
    """Whether tasks can read the results of others, and running ones can be stopped."""
    losses: tuple[type[BaseException], ...] = ()
    """The errors after which another attempt may succeed."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._futures: set[Any] = set()

    def count_threads(self) -> int:
        # The protocol has no way to ask, but the standard library's pools and their kin agree.
        return int(getattr(self._executor, "_max_workers", None) or worker_count())

    def start(self, sent: RemoteProblem, once: Sequence[RemoteProblem], arrays: Tensors) -> None:
        """Have the subtrees contracted that no slice changes, ahead of any `contract`."""
        futures = [self._submit_box(each, (), arrays) for each in once]
        self._sent, self._arrays = sent, arrays
        self._fixed = remote.by_number(once, [self.result(future) for future in futures])

    def contract(self, box: Box) -> Any:
        """The future of a `Term`."""
        return self._submit_box(self._sent, box, self._arrays, self._fixed)

    def add(self, futures: list[Any]) -> Any:
        """The future of their sum. There is only one unless it `keeps_results`."""
        return futures[0]

    def wait(self, future: Any) -> None:
        """Return once a task that goes into a sum is done, and let go of it."""

    def result(self, future: Any) -> Term:
        try:
            term: Term = future.result()
        except BrokenExecutor as error:
            raise DeviceError(f"the executor has lost a worker: {error}") from None
        self._futures.discard(future)
        return term

    def close(self) -> None:
        """Withdraw the tasks that are left."""
        while self._futures:
            self._futures.pop().cancel()

    def _submit_box(self, sent: RemoteProblem, box: Box, *sources: Any) -> Any:
        arrays, exponent = remote.cut(sent, box, *sources)
        threads = self.count_threads()
        try:
            future = self._executor.submit(remote.run, sent, box, arrays, exponent, threads)
        except RuntimeError as error:
            raise DeviceError(f"the executor takes no tasks: {error}") from None
        self._futures.add(future)
        return future


class DaskWorkers(Workers):
    """A Dask cluster. Its workers fetch the operands, and partial results, from each other."""

    keeps_results = True

    def __init__(self, client: Any) -> None:
        if getattr(client, "asynchronous", False):
            raise ArgumentError("executor must be a blocking Dask client, not an asynchronous one")
        with loading():
            from distributed import KilledWorker
            from distributed.client import ClosedClientError
            from distributed.comm import CommClosedError
            from distributed.core import RPCClosed

        super().__init__(client)
        closed = ClosedClientError, CommClosedError, RPCClosed
        self.losses = CancelledError, KilledWorker, remote.AbandonedError, *closed
        self._priorities = count(0, -1)  # Results are taken in the order of their tasks.

    def count_threads(self) -> int:
        client = self._executor
        if client.status != "running":
            raise DeviceError(f"the executor's Dask client is {client.status}")
        try:
            client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
            return max(sum(client.nthreads().values()), 1)
        except TimeoutError:
            raise DeviceError(
                f"the cluster has had no worker for {_SECONDS_FOR_A_WORKER} seconds"
            ) from None
        except (OSError, AttributeError) as error:  # A client that is closing drops its scheduler.
            raise DeviceError(f"the cluster's scheduler cannot be reached: {error}") from None

    def start(self, sent: RemoteProblem, once: Sequence[RemoteProblem], arrays: Tensors) -> None:
        name = uuid4().hex
        keys = f"einfold-operands-{name}", f"einfold-problem-{name}"
        scattered = self._executor.scatter(dict(zip(keys, (arrays, sent))))
        self._futures.update(scattered.values())
        self._arrays, self._sent = map(scattered.get, keys)
        self._fixed = self._submit(remote.prepare, once, self._arrays)

    def contract(self, box: Box) -> Any:
        return self._submit(remote.contract, self._sent, box, self._arrays, self._fixed)

    def add(self, futures: list[Any]) -> Any:
        level, between = futures, []
        while len(level) > 1:
            between += level if level is not futures else []
            groups = [
                level[at : at + _TERMS_PER_SUM] for at in range(0, len(level), _TERMS_PER_SUM)
            ]
            level = [self._submit(remote.add_up, self._sent, *group) for group in groups]
        for future in between:
            self._release(future)
        return level[0]

    def wait(self, future: Any) -> None:
        if error := future.exception():
            raise error
        self._release(future)  # Its sum keeps it for as long as it is needed.

    def result(self, future: Any) -> Term:
        term: Term = future.result()
        self._release(future)
        return term

    def close(self) -> None:
        while self._futures:
            self._futures.pop().release()

    def _submit(self, *call: Any) -> Any:
        future = self._executor.submit(*call, pure=False, priority=next(self._priorities))
        self._futures.add(future)
        return future

    def _release(self, future: Any) -> None:
        self._futures.discard(future)
        future.release()


def workers_of(executor: Any) -> Workers:
    return DaskWorkers(executor) if hasattr(executor, "scatter") else Workers(executor)
