"""Planning and contracting, here or on a server, with a bar if that takes long."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

import einfold
from einfold.adapters.arrays import in_pieces
from einfold.cli.inputs import ArrayInFile
from einfold.client.bars import ProgressBar
from einfold.engine.factors import dtype_for
from einfold.errors import DTypeError
from einfold.options import read_options
from einfold.planner.bind import bind
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.form import Form
from einfold.planner.parse import parse
from einfold.schemas.forms import CHUNK_BYTES, HostArray

if TYPE_CHECKING:
    from einfold.client.clients import Client

_TICK_SECONDS = 0.1
# A few seconds' work. From here on it is a job, which reports progress and outlasts a restart.
_JOB_MULTIPLY_ADDS = 10**11

_Options = Mapping[str, Any]


def checked_result(
    equation: str, operands: Sequence[ArrayInFile], options: _Options, alpha: complex | None
) -> Form:
    """The result's shape and dtype. It raises for any mistake that the files' headers show."""
    given = dict(options)
    dtype = read_dtype(given.pop("dtype")) if "dtype" in given else None
    shapes, dtypes = [x.form.shape for x in operands], [x.form.dtype for x in operands]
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

    def __init__(self, progress: bool | None) -> None:
        self._progress = progress
        self._activity, self._done, self._total = "planning", 0, 0

    def plan(self, equation: str, operands: Sequence[Any], options: _Options) -> einfold.Plan:
        with self._showing():
            return einfold.plan(equation, *operands, **options, progress=self._report)

    def run(
        self, equation: str, arrays: Sequence[Any], options: _Options, scaling: _Options
    ) -> Any:
        with self._showing():
            contraction = einfold.compile(equation, *arrays, **options, progress=self._report)
            self._activity, self._done, self._total = "contracting", 0, 0
            return contraction(*arrays, **scaling)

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

    def plan(self, equation: str, operands: Sequence[Any], options: _Options) -> einfold.Plan:
        return self._client.plan(equation, *operands, **options)

    def run(
        self, equation: str, arrays: Sequence[Any], options: _Options, scaling: _Options
    ) -> Any:
        client, plan = self._client, self.plan(equation, arrays, options)
        options = {**options, **scaling, "optimize": plan}
        most = min(client.capabilities()["limits"]["max_multiply_adds"], _JOB_MULTIPLY_ADDS)
        if plan.multiply_adds <= most:
            return client.einsum(equation, *arrays, **options)
        job = client.submit(equation, *arrays, **options)
        try:
            return job.result()
        finally:
            with suppress(einfold.ServiceError):  # It stops the job, or else frees its result.
                job.cancel()


@contextmanager
def open_runner(
    server: str | None, token: str | None, progress: bool | None
) -> Iterator[LocalRunner | RemoteRunner]:
    if server is None:
        yield LocalRunner(progress)
    else:
        with einfold.Client(server, token, progress=progress) as client:
            yield RemoteRunner(client)
