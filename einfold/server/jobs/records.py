"""What the server knows of one job: what is saved of it, the files that it holds, and its pace."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from einfold.schemas.forms import read_form
from einfold.schemas.models import JobState
from einfold.schemas.results import Stored
from einfold.server.files import File, Files
from einfold.server.jobs.checkpoints import Checkpoint
from einfold.server.jobs.work import JobWork
from einfold.server.tensors import ResidentTensor, ResidentTensors


@dataclass
class JobStatus:
    """The part of a job that is saved as JSON whenever it changes. New fields need defaults."""

    result_file: str
    result_bytes: int
    order: str
    is_binary: bool
    """Whether the request was safetensors, which the result then is by default."""
    submitted_at: float = field(default_factory=time.time)
    state: JobState = "queued"
    attempts: int = 0
    finished_at: float | None = None
    error: dict[str, Any] | None = None
    is_program: bool = False
    slice_count: int = 1
    name: str | None = None
    key: str | None = None
    """The request's Idempotency-Key. `body_checksum` tells a repeat from another use of it."""
    body_checksum: int | None = None
    into: dict[str, Stored] = field(default_factory=dict)
    """The outputs that become resident tensors, by their positions."""
    into_files: list[str] = field(default_factory=list)
    elapsed_seconds: float = 0
    checkpoint: list[Any] | None = None
    """The fields of the last `Checkpoint`."""
    excused_attempts: int = 0
    """The attempts before the last that saved a checkpoint. They did not keep it from going on."""

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        return Checkpoint(*self.checkpoint) if self.checkpoint else None


class Pace:
    """The clock of a running job, and how fast this attempt goes."""

    def __init__(self, elapsed_seconds: float) -> None:
        self._origin = time.monotonic() - elapsed_seconds
        self._first = self._last = (0.0, Fraction(1))  # A time, and the fraction done by then.

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._origin

    @property
    def remaining_seconds(self) -> float | None:
        (began, first), (seen, last) = self._first, self._last
        if last == first:
            return None
        return max((seen - began) * float((1 - last) / (last - first)) + seen - time.monotonic(), 0)

    def note(self, fraction: Fraction) -> None:
        """Timing starts again until work is being done, since loading says nothing of the pace."""
        self._last = time.monotonic(), fraction
        if fraction <= self._first[1]:
            self._first = self._last


@dataclass
class JobRecord:
    """A job that has not expired, with the files that it holds."""

    id: str
    owner: str
    status: JobStatus
    result: File | None
    inputs: list[File]
    drafts: list[ResidentTensor]
    """The tensors of `status.into`, until the job ends."""
    fraction: Fraction = Fraction(0)
    """The fraction of the work that is done."""
    pace: Pace | None = None
    task: asyncio.Task[None] | None = None
    """The task that runs the job, and then waits for it to expire."""
    ending: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while the job is cancelled or its results are recorded, so that only one happens."""

    @property
    def elapsed_seconds(self) -> float:
        return self.pace.elapsed_seconds if self.pace else self.status.elapsed_seconds

    def info(self, expiry_seconds: float) -> dict[str, Any]:
        status, is_done = self.status, self.status.state == "done"
        fraction = 1 if is_done else self.fraction
        return {
            "id": self.id,
            "name": status.name,
            "state": status.state,
            "fraction": float(fraction),
            "slices_done": int(fraction * status.slice_count),
            "slice_count": status.slice_count,
            "elapsed_seconds": self.elapsed_seconds,
            "remaining_seconds": 0 if is_done else self.pace and self.pace.remaining_seconds,
            "attempts": status.attempts,
            "order": status.order,
            "submitted_at": status.submitted_at,
            "expires_at": status.finished_at and status.finished_at + expiry_seconds,
            "error": status.error,
        }

    def rewind(self) -> None:
        """Count as done only what the last checkpoint has."""
        checkpoint = self.status.last_checkpoint
        self.fraction = Fraction(checkpoint.fraction if checkpoint else 0)

    def hold_files(self, files: Files) -> None:
        for file in filter(None, (*self.inputs, self.result)):
            files.keep(file, self.owner)
        for draft in self.drafts:
            draft.file.hold()

    def release_files(self, files: Files, keep_result: bool = False) -> None:
        while self.inputs:
            files.let_go(self.inputs.pop(), self.owner)
        while self.drafts:
            self.drafts.pop().file.release()
        if self.result and not keep_result:
            files.let_go(self.result, self.owner)
            self.result = None


def restore_job(
    files: Files, tensors: ResidentTensors, id: str, owner: str, status_json: str, work_json: str
) -> JobRecord:
    """A job from its row, with its files held. Only an unfinished one has `work_json`."""
    status = JobStatus(**json.loads(status_json))
    job = JobRecord(id, owner, status, None, [], [])
    if status.state == "done":
        job.result = files.restore(status.result_file, owner, status.result_bytes)
    elif work_json:
        operands = JobWork(**json.loads(work_json)).operands
        job.inputs = [files.restore(name, owner) for name in dict(operands)]
        with files.expect(status.result_file, owner, status.result_bytes) as result:
            job.result = files.keep(result, owner)
        job.drafts = [
            tensors.draft(owner, info["name"], read_form(info), file_name)
            for info, file_name in zip(status.into.values(), status.into_files)
        ]
        job.rewind()
    return job
