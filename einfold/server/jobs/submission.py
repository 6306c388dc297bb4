"""From a request to a job: it is planned, admitted and written to disk before the reply."""

import asyncio
import re
from functools import partial
from uuid import uuid4
from weakref import WeakValueDictionary

from einfold.errors import ArgumentError, RequestError
from einfold.program.pytree import LEAF
from einfold.schemas.binary import write_header
from einfold.schemas.models import JobRequest
from einfold.server.admission import Admission, Planned, RequestContext, bytes_in
from einfold.server.body import RequestBody
from einfold.server.files import File, Files
from einfold.server.jobs.programs import describe_program
from einfold.server.jobs.queue import Jobs
from einfold.server.jobs.records import JobRecord, JobStatus
from einfold.server.jobs.work import JobWork, describe_work, result_header
from einfold.server.programs import ProgramSpec
from einfold.server.scheduler import Scheduler
from einfold.server.settings import Settings
from einfold.server.spec import is_long, with_headroom

_KEY = re.compile(r"[ -~]{1,255}")
_LIMIT = "max_job_multiply_adds"


class Submissions:
    """Makes jobs of requests. Those with the same Idempotency-Key make one job."""

    def __init__(
        self,
        settings: Settings,
        admission: Admission,
        scheduler: Scheduler,
        files: Files,
        jobs: Jobs,
    ) -> None:
        self._settings, self._admission, self._scheduler = settings, admission, scheduler
        self._files, self._jobs = files, jobs
        self._keys_in_use: WeakValueDictionary[tuple[str, str], asyncio.Lock]
        self._keys_in_use = WeakValueDictionary()

    async def submit(
        self, context: RequestContext, body: RequestBody, key: str | None
    ) -> JobRecord:
        if key is None:
            return await self._make_job(context, body, None)
        if not _KEY.fullmatch(key):
            raise RequestError("an Idempotency-Key is 1 to 255 printable ASCII characters")
        body.checksum = 0
        # A repeat may come while the first request is still being stored.
        async with self._keys_in_use.setdefault((context.owner, key), asyncio.Lock()):
            job = self._jobs.with_key(context.owner, key)
            if job is None:
                return await self._make_job(context, body, key)
        await body.skip()
        if body.checksum != job.status.body_checksum:
            raise ArgumentError(
                f"the Idempotency-Key is that of job {job.id}, whose request had another body"
            )
        return job

    async def _make_job(
        self, context: RequestContext, body: RequestBody, key: str | None
    ) -> JobRecord:
        self._jobs.require_queue_place(context.owner)
        planned = await self._admission.plan(context, body, JobRequest)
        planned, needed, remote_bytes = await self._admit(planned, body)
        call, spec, cost, _, _ = planned
        is_program = isinstance(spec, ProgramSpec)

        drafts = self._admission.drafts(context, planned)
        into = {str(at): draft.info() for at, draft in drafts.items()}
        header = result_header(cost.outputs, into, spec.results if is_program else LEAF, is_program)
        returned = [form for at, form in enumerate(cost.outputs) if at not in drafts]
        result = self._allocate(context, len(header) + bytes_in(returned))
        operands = await self._store_operands(context, body, planned)
        named = [(file.name, number) for file, number in operands]
        work = await self._describe(planned, body, named, needed, remote_bytes)

        status = JobStatus(
            result.name,
            result.nbytes,
            work.options.get("order", "C"),
            body.is_binary,
            is_program=is_program,
            slice_count=1 if is_program else cost.slice_count,
            name=call.name,
            key=key,
            body_checksum=body.checksum,
            into=into,
            into_files=[draft.file.name for draft in drafts.values()],
        )
        inputs = list(dict(operands))
        job = JobRecord(uuid4().hex, context.owner, status, result, inputs, [*drafts.values()])
        context.may_have_committed = True
        await self._jobs.accept(job, work)
        return job

    async def _admit(self, planned: Planned, body: RequestBody) -> tuple[Planned, int, int]:
        """The job as it fits, the memory that it needs here, and that which a cluster provides."""
        resident = {tensor.file: tensor.form for tensor in planned.resident.values()}
        operand_bytes = bytes_in([*planned.call.tensors.forms, *resident.values()])
        if self._is_remote(planned):
            self._admission.require_work(planned.cost, _LIMIT)
        else:
            planned = await self._admission.fit(planned, operand_bytes, body, _LIMIT)
        cost = planned.cost
        remote_bytes = cost.peak_bytes * self._is_remote(planned)
        working_bytes = cost.peak_bytes - remote_bytes
        needed = self._scheduler.memory_needed(operand_bytes, working_bytes, *cost.outputs)
        return planned, needed, remote_bytes

    def _is_remote(self, planned: Planned) -> bool:
        """Whether all its steps run on the cluster."""
        is_sliced = not isinstance(planned.spec, ProgramSpec) and planned.cost.slice_count > 1
        return is_sliced and self._settings.cluster is not None

    async def _store_operands(
        self, context: RequestContext, body: RequestBody, planned: Planned
    ) -> list[tuple[File, int]]:
        """Write the request's own tensors. Returns each operand's file, and its number there."""
        call, forms = planned.call, planned.call.tensors.forms
        if forms:
            header = write_header({str(number): form for number, form in enumerate(forms)}, {})
            own = self._allocate(context, len(header) + bytes_in(forms))
            await body.write_to(own, header, *call.tensors)
        await body.finish()
        return [
            (own, n) if isinstance(n, int) else (planned.resident[n].file, 0) for n in call.operands
        ]

    async def _describe(
        self,
        planned: Planned,
        body: RequestBody,
        operands: list[tuple[str, int]],
        needed: int,
        remote_bytes: int,
    ) -> JobWork:
        """The work. It takes more memory than is `needed`, if there is some for its checkpoints."""
        spec, cost, spare = planned.spec, planned.cost, self._scheduler.memory.capacity - needed
        if isinstance(spec, ProgramSpec):
            has_cluster = self._settings.cluster is not None
            describe = partial(
                describe_program, cost=cost, spare_bytes=spare, has_cluster=has_cluster
            )
            program, more = await self._scheduler.search(describe, spec, body)
            return JobWork("", None, spec.options, operands, needed + more, False, program)
        is_watched = is_long(spec, cost)
        if (is_watched or spec.is_scaled or spec.sparse_counts) and not remote_bytes:
            spec, headroom = with_headroom(spec, cost, spare)
            needed += headroom
        work = describe_work(spec, cost.order, operands, needed, is_watched)
        return work._replace(remote_bytes=remote_bytes)

    def _allocate(self, context: RequestContext, nbytes: int) -> File:
        return context.held.enter_context(self._files.allocate(context.owner, nbytes))
