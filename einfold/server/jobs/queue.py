"""The queue of jobs, which outlive their request, and the server too."""

import asyncio
import json
import logging
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from fractions import Fraction
from functools import partial
from math import inf, nextafter
from typing import Any

from einfold.errors import EinfoldError, JobError, NotFoundError, OverloadError, StorageError
from einfold.schemas.forms import read_form
from einfold.schemas.models import JobState
from einfold.schemas.problems import problem_of
from einfold.schemas.text import write_json
from einfold.server.budget import Budget, Reservation
from einfold.server.database import Database, Statement
from einfold.server.files import Files
from einfold.server.jobs.checkpoints import Checkpoint, CheckpointFolder, JournalSetup
from einfold.server.jobs.records import JobRecord, JobStatus, Pace, restore_job
from einfold.server.jobs.work import JobOutputs, JobWork, run_job
from einfold.server.settings import Settings
from einfold.server.spec import within_work
from einfold.server.tensors import ResidentTensors
from einfold.server.workers import WorkerDiedError, Workers

_log = logging.getLogger("einfold.jobs")
_REUSE_BYTES = 64 * 2**20  # After a larger job the process ends, which frees all it held.


class Jobs:
    """Runs each job in a process that can be killed. Owners take turns."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        files: Files,
        tensors: ResidentTensors,
        memory: Budget,
    ) -> None:
        self._settings = settings
        self._database = database
        self._files = files
        self._tensors = tensors
        self._memory = memory
        self._workers = Workers()
        self._slots = asyncio.Semaphore(settings.max_running_jobs)
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, settings.max_running_jobs)
        )
        self._jobs: dict[str, JobRecord] = {}
        self._by_key: dict[tuple[str, str | None], JobRecord] = {}
        self._unfinished: Counter[str] = Counter()
        rows = database.read("SELECT id, owner, status, work FROM jobs ORDER BY rowid")
        self._saved = [restore_job(files, tensors, *row) for row in rows]
        self._latest = max((job.status.submitted_at for job in self._saved), default=0.0)
        self._checkpoints = CheckpointFolder(settings.data_dir)
        self._checkpoints.remove("", [job.status.last_checkpoint for job in self._saved])

    def resume(self) -> None:
        for job in self._saved:
            self._start(job)
        self._saved.clear()

    async def close(self) -> None:
        """Stop the running jobs. They go on after a restart, and no attempt is lost."""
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

    def with_key(self, owner: str, key: str) -> JobRecord | None:
        return self._by_key.get((owner, key))

    def listed(self, owner: str, state: JobState | None, before: float) -> list[JobRecord]:
        """The owner's jobs that were submitted before a time, newest first."""
        jobs = [
            job
            for job in self._jobs.values()
            if job.owner == owner
            and state in (None, job.status.state)
            and job.status.submitted_at < before
        ]
        return sorted(jobs, key=lambda job: job.status.submitted_at, reverse=True)

    def info(self, job: JobRecord) -> dict[str, Any]:
        return job.info(self._settings.job_expiry_seconds)

    def require_queue_place(self, owner: str) -> None:
        most = self._settings.max_queued_jobs
        if self._unfinished[owner] >= most:
            raise OverloadError(
                f"you already have max_queued_jobs={most} unfinished jobs", "max_queued_jobs"
            )

    async def accept(self, job: JobRecord, work: JobWork) -> None:
        """Hold the job's files, queue it, and return once it is on disk."""
        self.require_queue_place(job.owner)
        # No two jobs have the same time, so a page of the list can end at one.
        self._latest = job.status.submitted_at = max(time.time(), nextafter(self._latest, inf))
        job.hold_files(self._files)
        self._unfinished[job.owner] += 1  # It counts already, against concurrent requests.
        row = job.id, job.owner, write_json(asdict(job.status)), write_json(work._asdict())
        try:
            await self._files.commit([("INSERT INTO jobs VALUES (?, ?, ?, ?)", *row)], job.inputs)
        except StorageError:
            job.release_files(self._files)
            raise
        finally:
            self._unfinished[job.owner] -= 1
        self._start(job)

    async def cancel(self, job: JobRecord) -> None:
        """Stop the job if it is unfinished, and discard its result if it is done."""
        async with job.ending:
            if job.status.state not in ("failed", "cancelled"):
                await _stop(job)
                await self._finish(job, "cancelled")
                job.task = asyncio.create_task(self._expire(job))

    def _start(self, job: JobRecord) -> None:
        self._jobs[job.id] = job
        if job.status.key:
            self._by_key[job.owner, job.status.key] = job
        is_unfinished = job.status.finished_at is None
        self._unfinished[job.owner] += is_unfinished
        if is_unfinished:
            job.status.state = "queued"
        job.task = asyncio.create_task(self._run(job) if is_unfinished else self._expire(job))

    async def _run(self, job: JobRecord) -> None:
        try:
            async with self._turns[job.owner], self._slots:
                await self._attempt(job)
            async with job.ending:
                await self._finish(job, "done")
        except EinfoldError as error:
            await self._finish(job, "failed", error)
        except Exception:
            _log.exception("job failed", extra={"fields": {"job": job.id}})
            await self._finish(job, "failed", EinfoldError("the server's log has the cause"))
        await self._expire(job)

    async def _attempt(self, job: JobRecord) -> None:
        settings = self._settings
        # Its work may be a whole program, so it is in memory only while the job has its turn.
        (text,) = await self._database.fetch("SELECT work FROM jobs WHERE id = ?", job.id)
        work = JobWork(**json.loads(text))
        # The server may have been restarted without the cluster that the job was admitted for.
        nbytes = work.memory_bytes + (0 if settings.cluster else work.remote_bytes)
        settings.require("max_memory_bytes", nbytes, "the job needs {}")
        with Reservation(self._memory, None, job.owner) as memory:
            await memory.resize(nbytes)
            while job.status.attempts - job.status.excused_attempts < settings.max_job_attempts:
                checkpoint = await self._checkpoints.if_sound(job.status.last_checkpoint)
                # Counted before it starts, in case it takes the server down with it.
                attempts = job.status.attempts + 1
                await self._change(job, state="running", attempts=attempts, checkpoint=checkpoint)
                with suppress(WorkerDiedError):
                    return await self._run_in_worker(job, work, nbytes <= _REUSE_BYTES)
        raise JobError(
            f"the job was interrupted max_job_attempts={settings.max_job_attempts} times without "
            "getting further, and is not run again in case it is the cause"
        )

    async def _run_in_worker(self, job: JobRecord, work: JobWork, is_small: bool) -> None:
        assert job.result
        job.rewind()
        job.pace = Pace(job.elapsed_seconds)
        on_gpu = work.options["backend"] == "cuda"
        if on_gpu and "cupy" in sys.modules:  # The worker cannot use this process's pool.
            await asyncio.to_thread(sys.modules["cupy"].get_default_memory_pool().free_all_blocks)
        written = [job.result, *(draft.file for draft in job.drafts)]
        checksums, result_bytes, into = await self._workers.run(
            partial(within_work, self._settings, "max_job_multiply_adds", run_job),
            work,
            {file.name: file.record for file in job.inputs},
            JobOutputs([file.path for file in written], job.status.into),
            self._settings.cluster,
            JournalSetup(
                self._checkpoints.path,
                job.id,
                job.status.last_checkpoint,
                self._settings.checkpoint_seconds,
                sum(file.nbytes for file in written),
            ),
            on_progress=partial(self._note, job),
            reuse=is_small and not on_gpu,
        )
        for file, checksum in zip(written, checksums):
            file.checksum = checksum
        self._files.resize(job.result, result_bytes)
        job.drafts = list(map(self._tensors.refitted, job.drafts, map(read_form, into.values())))
        job.status = replace(job.status, result_bytes=result_bytes, into=into)

    async def _note(self, job: JobRecord, news: Fraction | Checkpoint) -> None:
        """Take in a worker's report. A checkpoint is kept until the next is recorded."""
        if isinstance(news, Checkpoint):
            previous = job.status.last_checkpoint
            await self._change(job, checkpoint=news, excused_attempts=job.status.attempts - 1)
            if previous:
                await asyncio.to_thread(self._checkpoints.remove, previous.file)
        elif job.pace:
            job.fraction = news
            job.pace.note(news)

    async def _finish(
        self, job: JobRecord, state: JobState, error: EinfoldError | None = None
    ) -> None:
        was_unfinished = job.status.finished_at is None
        problem = problem_of(error) if error else None
        job.status.elapsed_seconds, job.pace = job.elapsed_seconds, None
        await self._change(
            job, state=state, finished_at=time.time(), error=problem, checkpoint=None
        )
        self._unfinished[job.owner] -= was_unfinished
        job.release_files(self._files, keep_result=state == "done")
        asyncio.get_running_loop().run_in_executor(None, self._checkpoints.remove, job.id)

    async def _change(self, job: JobRecord, **changes: Any) -> None:
        """Change a job's status, on disk first, so that what a client saw survives a crash."""
        status = replace(job.status, elapsed_seconds=job.elapsed_seconds, **changes)
        written = [job.result] if job.result and status.state == "done" else []
        if written and job.drafts:  # It is done only if its tensors are stored.
            await self._tensors.assign(job.drafts, None, [_update(job.id, status)], written)
        else:
            try:
                await self._files.commit([_update(job.id, status)], written)
            except StorageError:  # It goes on from memory. A restart would find its last state.
                _log.exception("job not saved", extra={"fields": {"job": job.id}})
        job.status = status
        if "state" in changes:
            fields = {"job": job.id, "owner": job.owner, "state": status.state}
            _log.info("job", extra={"fields": fields})

    async def _expire(self, job: JobRecord) -> None:
        assert job.status.finished_at
        await asyncio.sleep(
            job.status.finished_at + self._settings.job_expiry_seconds - time.time()
        )
        self._jobs.pop(job.id, None)
        self._by_key.pop((job.owner, job.status.key), None)
        with suppress(StorageError):  # It would expire again after a restart.
            await self._files.commit([("DELETE FROM jobs WHERE id = ?", job.id)])
        job.release_files(self._files)


def _update(job_id: str, status: JobStatus) -> Statement:
    update = "UPDATE jobs SET status = ?, work = NULL WHERE id = ?"
    if status.finished_at is None:  # A job that ends as the server stops must stay finished.
        update = "UPDATE jobs SET status = ? WHERE id = ? AND work IS NOT NULL"
    return update, write_json(asdict(status)), job_id


def _stop(job: JobRecord) -> asyncio.Future[Any]:
    assert job.task
    job.task.cancel()
    return asyncio.gather(job.task, return_exceptions=True)
