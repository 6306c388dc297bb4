"""Jobs: contractions that outlive their request, and the server too."""

import asyncio
import json
import logging
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any

from einfold.errors import EinfoldError, JobError, NotFoundError, OverloadError, StorageError
from einfold.schemas.models import JobState
from einfold.schemas.problems import problem_of
from einfold.schemas.text import write_json
from einfold.server.budget import Budget, Reservation
from einfold.server.database import Database
from einfold.server.files import File, Files
from einfold.server.settings import Settings
from einfold.server.work import JobWork, run_job
from einfold.server.workers import WorkerDiedError, Workers

_log = logging.getLogger("einfold.jobs")
_REUSE_BYTES = 64 * 2**20  # After a larger job the process ends, which frees all it held.


@dataclass
class JobStatus:
    """The part of a job that is saved as JSON whenever its state changes."""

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


@dataclass
class JobRecord:
    """A job that has not expired, with the files that it holds."""

    id: str
    owner: str
    status: JobStatus
    result: File | None
    inputs: list[File]
    fraction: float | Fraction = 0.0
    """The fraction of the work that is done, which is exact if it counts slices."""
    task: asyncio.Task[None] | None = None
    """The task that runs the job, and then waits for it to expire."""
    cancelling: asyncio.Lock = field(default_factory=asyncio.Lock)


class Jobs:
    """Runs each job in a process that can be killed. Owners take turns."""

    def __init__(self, settings: Settings, database: Database, files: Files, memory: Budget):
        self._settings = settings
        self._database = database
        self._files = files
        self._memory = memory
        self._workers = Workers()
        self._slots = asyncio.Semaphore(settings.max_running_jobs)
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, settings.max_running_jobs)
        )
        self._jobs: dict[str, JobRecord] = {}
        self._unfinished: Counter[str] = Counter()
        rows = database.read("SELECT id, owner, status, work FROM jobs ORDER BY rowid")
        self._saved = [_restore(files, *row) for row in rows]

    def resume(self) -> None:
        for job in self._saved:
            self._start(job)
        self._saved.clear()

    async def close(self) -> None:
        """Stop the running jobs. They run again after a restart, and no attempt is lost."""
        await asyncio.gather(*map(_stop, self._jobs.values()))
        for job in list(self._jobs.values()):
            if job.status.state == "running":
                await self._change(job, state="queued", attempts=job.status.attempts - 1)
        self._workers.close()

    def count(self, state: JobState) -> int:
        return sum(job.status.state == state for job in self._jobs.values())

    def get(self, owner: str, job_id: str) -> JobRecord:
        job = self._jobs.get(job_id)
        if job is None or job.owner != owner:
            raise NotFoundError(f"there is no job {job_id[:64]!r}; finished jobs expire")
        return job

    def info(self, job: JobRecord) -> dict[str, Any]:
        status, expiry = job.status, self._settings.job_expiry_seconds
        fraction = 1 if status.state == "done" else job.fraction
        return {
            "id": job.id,
            "state": status.state,
            "fraction": float(fraction),
            "slices_done": int(fraction * status.slice_count),
            "slice_count": status.slice_count,
            "attempts": status.attempts,
            "order": status.order,
            "submitted_at": status.submitted_at,
            "expires_at": status.finished_at and status.finished_at + expiry,
            "error": status.error,
        }

    def require_queue_place(self, owner: str) -> None:
        most = self._settings.max_queued_jobs
        if self._unfinished[owner] >= most:
            raise OverloadError(
                f"you already have max_queued_jobs={most} unfinished jobs", "max_queued_jobs"
            )

    async def accept(self, job: JobRecord, work: JobWork) -> None:
        """Hold the job's files, queue it, and return once it is on disk."""
        self.require_queue_place(job.owner)
        held = [file.hold() for file in (*job.inputs, job.result) if file]
        self._unfinished[job.owner] += 1  # It counts already, against concurrent requests.
        row = job.id, job.owner, write_json(asdict(job.status)), write_json(work._asdict())
        try:
            await self._files.commit(("INSERT INTO jobs VALUES (?, ?, ?, ?)", *row), job.inputs)
        except StorageError:
            for file in held:
                file.release()
            raise
        finally:
            self._unfinished[job.owner] -= 1
        self._start(job)

    async def cancel(self, job: JobRecord) -> None:
        """Stop the job if it is unfinished, and discard its result if it is done."""
        async with job.cancelling:
            if job.status.state not in ("failed", "cancelled"):
                await _stop(job)
                await self._finish(job, "cancelled")
                job.task = asyncio.create_task(self._expire(job))

    def _start(self, job: JobRecord) -> None:
        self._jobs[job.id] = job
        is_unfinished = job.status.finished_at is None
        self._unfinished[job.owner] += is_unfinished
        if is_unfinished:
            job.status.state = "queued"
        job.task = asyncio.create_task(self._run(job) if is_unfinished else self._expire(job))

    async def _run(self, job: JobRecord) -> None:
        try:
            async with self._turns[job.owner], self._slots:
                await self._attempt(job)
        except EinfoldError as error:
            await self._finish(job, "failed", error)
        except Exception:
            _log.exception("job failed", extra={"fields": {"job": job.id}})
            await self._finish(job, "failed", EinfoldError("the server's log has the cause"))
        else:
            await self._finish(job, "done")
        await self._expire(job)

    async def _attempt(self, job: JobRecord) -> None:
        settings = self._settings
        # Its work may be a whole program, so it is in memory only while the job has its turn.
        (text,) = await self._database.fetch("SELECT work FROM jobs WHERE id = ?", job.id)
        work = JobWork(**json.loads(text))
        # The server may have been restarted without the cluster that the job was admitted for.
        nbytes = work.memory_bytes + (0 if settings.cluster else work.remote_bytes)
        settings.require("max_memory_bytes", nbytes, "the job needs {}")
        on_gpu = work.options["backend"] == "cuda"
        assert job.result
        with Reservation(self._memory, None, job.owner) as memory:
            await memory.resize(nbytes)
            while job.status.attempts < settings.max_job_attempts:
                # Counted before it starts, in case it takes the server down with it.
                await self._change(job, state="running", attempts=job.status.attempts + 1)
                job.fraction = 0.0
                if on_gpu and "cupy" in sys.modules:  # The worker cannot use this process's pool.
                    await asyncio.to_thread(
                        sys.modules["cupy"].get_default_memory_pool().free_all_blocks
                    )
                with suppress(WorkerDiedError):
                    job.result.checksum = await self._workers.run(
                        run_job,
                        work,
                        {file.name: file.record for file in job.inputs},
                        job.result.path,
                        settings.cluster,
                        on_progress=partial(setattr, job, "fraction"),
                        reuse=nbytes <= _REUSE_BYTES and not on_gpu,
                    )
                    return
        raise JobError(
            f"the job was interrupted max_job_attempts={settings.max_job_attempts} times, "
            "and is not run again in case it is the cause"
        )

    async def _finish(
        self, job: JobRecord, state: JobState, error: EinfoldError | None = None
    ) -> None:
        was_unfinished = job.status.finished_at is None
        problem = problem_of(error) if error else None
        await self._change(job, state=state, finished_at=time.time(), error=problem)
        self._unfinished[job.owner] -= was_unfinished
        _release(job, keep_result=state == "done")

    async def _change(self, job: JobRecord, **changes: Any) -> None:
        """Change a job's status, on disk first, so that what a client saw survives a crash."""
        status = replace(job.status, **changes)
        values = write_json(asdict(status)), job.id
        update = "UPDATE jobs SET status = ?, work = NULL WHERE id = ?"
        if status.finished_at is None:  # A job that ends as the server stops must stay finished.
            update = "UPDATE jobs SET status = ? WHERE id = ? AND work IS NOT NULL"
        written = [job.result] if job.result and status.state == "done" else []
        try:
            await self._files.commit((update, *values), written)
        except StorageError:  # The job goes on from memory. A restart would find its last state.
            _log.exception("job not saved", extra={"fields": {"job": job.id}})
        job.status = status
        fields = {"job": job.id, "owner": job.owner, "state": status.state}
        _log.info("job", extra={"fields": fields})

    async def _expire(self, job: JobRecord) -> None:
        assert job.status.finished_at
        await asyncio.sleep(
            job.status.finished_at + self._settings.job_expiry_seconds - time.time()
        )
        self._jobs.pop(job.id, None)
        with suppress(StorageError):  # It would expire again after a restart.
            await self._files.commit(("DELETE FROM jobs WHERE id = ?", job.id))
        _release(job, keep_result=False)


def _restore(
    files: Files, job_id: str, owner: str, status_json: str, work_json: str | None
) -> JobRecord:
    status = JobStatus(**json.loads(status_json))
    work = None if work_json is None else JobWork(**json.loads(work_json))
    inputs = [files.restore(name, owner) for name in dict(work.operands if work else ())]
    result, is_done = None, status.state == "done"
    if work or is_done:
        result = files.restore(status.result_file, owner, status.result_bytes, is_written=is_done)
    return JobRecord(job_id, owner, status, result, inputs)


def _stop(job: JobRecord) -> asyncio.Future[Any]:
    assert job.task
    job.task.cancel()
    return asyncio.gather(job.task, return_exceptions=True)


def _release(job: JobRecord, keep_result: bool) -> None:
    while job.inputs:
        job.inputs.pop().release()
    if job.result and not keep_result:
        job.result.release()
        job.result = None
