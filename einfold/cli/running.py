"""Planning and contracting, here or on a server, with a bar if that takes long."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

import einfold
from einfold.adapters.arrays import in_pieces
from einfold.cli.inputs import ArrayInFile, arrays_in, file_of
from einfold.cli.resident import connect, is_resident, read_reference, target_of
from einfold.client.bars import ProgressBar
from einfold.engine.factors import dtype_for
from einfold.errors import ArgumentError, DTypeError
from einfold.lazy import loading
from einfold.options import read_options
from einfold.planner.bind import bind
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.form import Form
from einfold.planner.parse import parse
from einfold.schemas.forms import CHUNK_BYTES, HostArray

if TYPE_CHECKING:
    from einfold.client.clients import Client, Job

_TICK_SECONDS = 0.1
# A few seconds' work. From here on it is a job, which reports progress and outlasts a restart.
_JOB_MULTIPLY_ADDS = 10**11

_Options = Mapping[str, Any]


def checked_result(
    equation: str, operands: Sequence[Any], options: _Options, alpha: complex | None
) -> Form:
    """The result's shape and dtype. It raises for any mistake that the files' headers show."""
    given = dict(options)
    dtype = read_dtype(given.pop("dtype")) if "dtype" in given else None
    forms = [each.form if isinstance(each, ArrayInFile) else each for each in operands]
    shapes, dtypes = [x.shape for x in forms], [x.dtype for x in forms]
    checked = read_options(given)
    network = bind(parse(equation), shapes, dtypes, dtype, checked)
    if alpha is None:
        return Form(network.merged_shape, network.dtype)
    return Form(
        network.merged_shape, dtype_for((alpha, 0), network.dtype, dtype is not None, checked)
    )


def require_in_range(array: HostArray, dtype: DType, position: int) -> None:
    """Raise if converting the array would wrap an integer or make a finite number infinite."""
    if np.can_cast(array.dtype, dtype):
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    most = CHUNK_BYTES // array.dtype.itemsize
    piece: Any
    for piece in (x for each in in_pieces(array) for x in np.nditer(each, flags, buffersize=most)):
        for part in (piece.real, piece.imag) if piece.dtype.kind == "c" else (piece,):
            with np.errstate(all="ignore"):
                converted = part.astype(dtype)
                is_float = dtype.kind not in "biu"
                is_lost = (
                    np.isfinite(converted) != np.isfinite(part) if is_float else converted != part
                )
            if is_lost.any():
                raise DTypeError(
                    f"operand {position} holds {part[is_lost][0]!s}, which {dtype} cannot hold; "
                    "choose a wider --dtype"
                )


class LocalRunner:
    """Plans and contracts in this process."""

    operands_in = staticmethod(arrays_in)
    require_in_range = staticmethod(require_in_range)

    def __init__(self, progress: bool | None) -> None:
        self._progress = progress
        self._activity, self._done, self._total = "planning", 0, 0

    def plan(self, equation: str, operands: Sequence[Any], options: _Options) -> einfold.Plan:
        with self._showing():
            return einfold.plan(equation, *operands, **options, progress=self._report)

    def run(
        self, equation: str, arrays: Sequence[Any], options: _Options, scaling: _Options, out: Any
    ) -> Any:
        with self._showing():
            contraction = einfold.compile(equation, *arrays, **options, progress=self._report)
            self._activity, self._done, self._total = "contracting", 0, 0
            return contraction(*arrays, **scaling, out=out)

    def _report(self, done: int, total: int) -> None:
        self._done, self._total = done, total

    @contextmanager
    def _showing(self) -> Iterator[None]:
        """Show a bar. A thread draws it, so that its clock runs even during one long step."""
        is_over = threading.Event()

        def keep_bar() -> None:
            with ProgressBar(self._progress) as bar:
                while not is_over.wait(_TICK_SECONDS):
                    self._show(bar)
                self._show(bar)

        thread = threading.Thread(target=keep_bar)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _show(self, bar: ProgressBar) -> None:
        done, total = self._done, self._total
        if total > 1 or done:
            is_sliced = self._activity == "contracting" and total > 1
            bar.show(self._activity, done / total, 1, f"{done:,}/{total:,} slices" * is_sliced)
        else:
            bar.show(self._activity, 0, None)


class RemoteRunner:
    """Plans and contracts on a server. Long work goes as a job."""

    def __init__(self, client: "Client") -> None:
        self._client = client

    def operands_in(self, word: str) -> Sequence[Any]:
        """The handle or the arrays that a word names."""
        if is_resident(word):
            return [self._client.tensor(*read_reference(word))]
        if not os.path.exists(file_of(word)):
            raise ArgumentError(f"there is no file {word!r}; a resident tensor is written @{word}")
        return arrays_in(word)

    def require_in_range(self, array: Any, dtype: DType, position: int) -> None:
        with loading():
            from einfold.client.handles import Handle

        if isinstance(array, Handle) and not np.can_cast(array.dtype, dtype):
            array = self._client.run(_extremes, array) if prod(array.shape) else np.zeros(0)
        require_in_range(array, dtype, position)

    def plan(self, equation: str, operands: Sequence[Any], options: _Options) -> einfold.Plan:
        return self._client.plan(equation, *operands, **options)

    def submit(
        self,
        equation: str,
        arrays: Sequence[Any],
        options: _Options,
        scaling: _Options,
        into: str | None,
        name: str | None = None,
    ) -> "Job":
        target = into and target_of(self._client, into)
        return self._client.submit(equation, *arrays, into=target, name=name, **options, **scaling)

    def run(
        self,
        equation: str,
        arrays: Sequence[Any],
        options: _Options,
        scaling: _Options,
        into: str | None = None,
    ) -> Any:
        """The result, or its handle if it is stored as the word `into` says."""
        client, plan = self._client, self.plan(equation, arrays, options)
        options = {**options, "optimize": plan}
        limits = client.capabilities()["limits"]
        is_short = plan.executed_multiply_adds <= min(
            limits["max_multiply_adds"], _JOB_MULTIPLY_ADDS
        )
        # The server's slices may add any amount of work to a plan that is near its memory.
        if is_short and plan.peak_bytes <= limits["max_memory_bytes"] // 2:
            call = partial(client.einsum_into, target_of(client, into)) if into else client.einsum
            return call(equation, *arrays, **options, **scaling)
        job = self.submit(equation, arrays, options, scaling, into)
        try:
            return job.result()
        finally:
            with suppress(einfold.ServiceError):  # It stops the job, or else frees its result.
                job.cancel()


def _extremes(array: Any) -> Any:
    """The least and the greatest of the finite parts of a traced array's elements."""
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    finite = [np.where(np.isfinite(part), part, 0) for part in parts]
    return einfold.stack([extreme(part) for part in finite for extreme in (np.min, np.max)])


@contextmanager
def open_runner(
    server: str | None, token: str | None, progress: bool | None, needs_server: bool
) -> Iterator[LocalRunner | RemoteRunner]:
    if server is None and not needs_server:
        yield LocalRunner(progress)
    else:
        with connect(server, token, progress) as client:
            yield RemoteRunner(client)
