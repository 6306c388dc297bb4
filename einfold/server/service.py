"""The server's state, and what the routes do with it, from a body to a value."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from pydantic import BaseModel

from einfold.executor.backends import choose_backend
from einfold.executor.sparse.checks import require_in_range
from einfold.program.pytree import PyTree
from einfold.schemas.binary import sole_header
from einfold.schemas.forms import HostTensor, form_of
from einfold.schemas.models import EinsumRequest, ProgramRequest
from einfold.schemas.results import Stored
from einfold.schemas.sparse import SparseForm
from einfold.server import decode, disk
from einfold.server.admission import Admission, RequestContext, keep_only
from einfold.server.body import RequestBody
from einfold.server.budget import Reservation
from einfold.server.database import Database, explaining_start
from einfold.server.files import File, Files
from einfold.server.jobs.queue import Jobs
from einfold.server.jobs.submission import Submissions
from einfold.server.scheduler import Scheduler
from einfold.server.settings import Settings, fit_to_machine
from einfold.server.spec import plan_as_json
from einfold.server.tensor_cache import TensorCache
from einfold.server.tensors import ResidentTensor, ResidentTensors


class Service:
    """All the server's state. It is made before the event loop starts, and used only on it."""

    def __init__(self, settings: Settings) -> None:
        backend = choose_backend(settings.backend, None, np.dtype(float))
        self.settings = settings = fit_to_machine(settings, backend.capacity)
        self.device = backend.device
        self.database = database = Database(settings.data_dir)
        self.scheduler = scheduler = Scheduler(settings)
        self.cache = TensorCache(settings.max_cache_bytes, backend.device)
        with explaining_start(settings.data_dir), ExitStack() as on_failure:
            on_failure.callback(database.close)
            self.files = Files(settings, database)
            self.tensors = ResidentTensors(database, self.files)
            self.jobs = Jobs(settings, database, self.files, self.tensors, scheduler.memory)
            self.files.remove_unused()
            on_failure.pop_all()
        self.admission = Admission(settings, scheduler, self.tensors, self.cache)
        self.submissions = Submissions(settings, self.admission, scheduler, self.files, self.jobs)

    async def close(self) -> None:
        await self.jobs.close()
        self.scheduler.close()
        self.database.close()

    async def plan(self, body: RequestBody) -> bytes:
        with self.scheduler.reservation(self.scheduler.memory, body.owner) as memory:
            spec = await self.scheduler.decode(body, memory, decode.decode_plan)
            await keep_only(memory, 0, spec)
            return await self.scheduler.search(plan_as_json, spec, body)

    async def contract(self, context: RequestContext, body: RequestBody) -> Any:
        """The outputs, or the description of the resident tensor that the result was stored as."""
        outputs, _ = await self._run(context, body, EinsumRequest, self.scheduler.contract)
        return outputs[0] if isinstance(outputs[0], dict) else outputs

    async def run_program(
        self, context: RequestContext, body: RequestBody
    ) -> tuple[Sequence[HostTensor | Stored], PyTree]:
        """The outputs, and how they nest."""
        outputs, spec = await self._run(context, body, ProgramRequest, self.scheduler.run_program)
        return outputs, spec.results

    async def put(
        self, context: RequestContext, body: RequestBody, name: str, is_shared: bool
    ) -> ResidentTensor:
        memory = self.admission.memory(context)
        tensors = await self.scheduler.decode(body, memory, decode.decode_tensor, body.is_binary)
        await self.admission.check_decoded(body, tensors, memory)
        draft = self.tensors.draft(context.owner, name, tensors.forms[0])
        context.held.enter_context(draft.file)
        if isinstance(draft.form, SparseForm):
            tensors = await self._read_and_check(body, tensors, memory)
        await body.write_to(draft.file, sole_header("tensor", draft.form), *tensors)
        context.may_have_committed = True
        return (await self.tensors.assign([draft], is_shared))[0]

    async def load(self, context: RequestContext, file: File) -> list[HostTensor]:
        """A resident tensor, or a job's results, for a reply in JSON."""
        self.settings.require("max_memory_bytes", file.nbytes, "the tensor takes {}")
        await self.admission.memory(context).resize(file.nbytes)
        return await asyncio.to_thread(disk.load, file.record)

    async def _read_and_check(
        self, body: RequestBody, tensors: decode.BodyTensors, memory: Reservation
    ) -> decode.BodyTensors:
        """An upload's sparse tensor, in memory. Whoever downloads it will trust its indices."""
        (form,) = tensors.forms
        self.settings.require("max_memory_bytes", form.nbytes, "the tensor takes {}")
        await body.reserve(memory, form.nbytes)
        array: Any = tensors.inline[0] if tensors.inline else await body.read_tensor(form)
        await asyncio.to_thread(require_in_range, array.entries, "the tensor")
        return decode.BodyTensors([], [array])

    async def _run(
        self,
        context: RequestContext,
        body: RequestBody,
        model: type[BaseModel],
        run: Callable[..., Awaitable[list[HostTensor]]],
    ) -> tuple[Sequence[HostTensor | Stored], Any]:
        """The outputs, and the spec. Those with names are stored, all or none, and described."""
        planned, needed = await self.admission.admit(context, body, model)
        drafts = self.admission.drafts(context, planned)
        operands = await self.admission.operands(context, body, planned, needed)
        arrays = await run(planned.spec, planned.cost, operands, body)
        if not drafts:
            return arrays, planned.spec
        drafts = {at: self.tensors.refitted(x, form_of(arrays[at])) for at, x in drafts.items()}
        for at, draft in drafts.items():
            await body.write_to(draft.file, sole_header("tensor", draft.form), [], [arrays[at]])
        context.may_have_committed = True
        stored = dict(zip(drafts, await self.tensors.assign([*drafts.values()])))
        outputs = [stored[at].info() if at in stored else each for at, each in enumerate(arrays)]
        return outputs, planned.spec
