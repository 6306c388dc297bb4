"""An einsum in a job's worker process: it reports, saves checkpoints, and uses the cluster."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from einfold.errors import DeviceError
from einfold.executor.backend import Array
from einfold.lazy import loading
from einfold.planner.plan import SavedOrder
from einfold.progress import State
from einfold.schemas.forms import HostTensor
from einfold.server.jobs.checkpoints import Journal, Saved
from einfold.server.spec import ContractionSpec, contract, on_host


@dataclass
class EinsumProgress:
    """The `Resumable` callback of an einsum that is a job, or a part of one."""

    journal: Journal
    restored: Saved
    """The checkpoint that the job went on from, if that was made in this part."""
    before: Fraction = Fraction(0)
    share: Fraction = Fraction(1)
    """The fractions of the job's work that come before the einsum, and that are in it."""
    rest: Saved = field(default_factory=lambda: Saved({}, {}))
    """What a checkpoint must hold of the rest of the job."""

    def __call__(self, done: int, total: int) -> None:
        self.journal.report(self.before + self.share * Fraction(done, total))

    def restore(self) -> State | None:
        facts, arrays = self.restored
        self.restored = Saved({}, {})  # Its file is mapped for as long as its arrays live.
        if "position" not in facts:
            return None
        return State(facts["position"], [arrays[key] for key in facts["sums"]])

    def is_due(self) -> bool:
        return self.journal.is_due()

    def save(self, state: State) -> None:
        sums: Mapping[str, Array] = {f"sum {at}": each for at, each in enumerate(state.arrays)}
        facts = {**self.rest.facts, "position": state.position, "sums": list(sums)}
        self.journal.save(Saved(facts, {**self.rest.arrays, **sums}))


def contract_in_job(
    spec: ContractionSpec,
    order: SavedOrder,
    operands: Sequence[Array],
    cluster: str | None,
    progress: EinsumProgress,
) -> list[HostTensor]:
    """Contract, on the cluster if there is one and the order has slices."""
    with _connect(cluster) if cluster and order.slices else nullcontext() as client:
        options = spec.options._replace(executor=client, progress=progress)
        placed = list(map(on_host, operands)) if client else operands
        return contract(spec._replace(options=options), order, placed)


def _connect(address: str) -> Any:
    """A Dask client. When this process is killed, Dask's scheduler drops the client's tasks."""
    with loading():
        from distributed import Client

    try:
        return Client(address, set_as_default=False)
    except OSError:
        raise DeviceError("the server's cluster cannot be reached; submit the job again") from None
