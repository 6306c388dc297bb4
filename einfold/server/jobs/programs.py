"""A program as a job, which runs stage by stage in a worker process."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, cast

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.devices import current, move
from einfold.planner.order.search import read_options_and_strategy, read_strategy
from einfold.program.primitives.einsum import Einsum
from einfold.program.stored import from_document, open_document
from einfold.schemas.forms import HostTensor
from einfold.server.jobs.checkpoints import Journal, Saved
from einfold.server.jobs.einsums import EinsumProgress, contract_in_job
from einfold.server.jobs.stages import Stage, cut_into_stages, kept, last_uses, part_of
from einfold.server.programs import Fusion, ProgramCost, ProgramSpec
from einfold.server.spec import (
    ContractionSpec,
    contraction_cost,
    device_for,
    on_host,
    with_headroom,
)


def describe_program(
    spec: ProgramSpec, cost: ProgramCost, spare_bytes: int, has_cluster: bool
) -> tuple[dict[str, Any], int]:
    """What a job saves of its program, in JSON's types, and how much of `spare_bytes` it takes."""
    stages, headroom, nbytes = cut_into_stages(cost, spare_bytes, has_cluster)
    document = open_document(cost.graph, spec.results)
    return {
        "document": document,
        "fusion": cost.fusion,
        "stages": stages,
        "headroom": headroom,
    }, nbytes


class StagedRun:
    """One attempt at a job's program, from its last checkpoint on."""

    def __init__(
        self, program: Mapping[str, Any], backend: str, cluster: str | None, journal: Journal
    ) -> None:
        """`program` is what the job has saved. One from before version 3 has no stages."""
        self._graph, _, _, self.results = from_document(program["document"])
        self._first, self._end = len(self._graph.inputs), len(self._graph.forms)
        self._stages = [Stage(*each) for each in program.get("stages", [(self._end, 1)])]
        self._total = max(sum(stage.work for stage in self._stages), 1)
        self._fusion = Fusion(*program.get("fusion", ()))
        self._headroom: int = program.get("headroom", 0)
        self._device, self._cluster, self._journal = device_for(backend), cluster, journal
        self._values: dict[int, Array] = {}
        """The values before `_start` that are still needed, apart from views."""
        self._start = self._first
        self._restored = journal.restore()

    def run(self, operands: Sequence[HostTensor]) -> list[HostTensor]:
        self._resume(operands)
        uses, values = last_uses(self._graph), self._values
        done = sum(stage.work for stage in self._stages if stage.stop <= self._start)
        for stop, work, is_watched in [each for each in self._stages if each.stop > self._start]:
            if is_watched:
                values[self._start] = self._run_einsum(done, work)
            elif stop < self._end:
                wanted = kept(self._graph, uses, self._start, stop)
                values.update(zip(wanted, self._compute(wanted)))
            else:
                break
            self._start, self._restored, done = stop, Saved({}, {}), done + work
            for number in [n for n in values if uses[n] < stop]:
                del values[number]
            self._journal.report(Fraction(done, self._total))
            if stop < self._end and self._journal.is_due():
                self._journal.save(self._state())
        outputs = self._compute(self._graph.outputs)
        return [on_host(outputs.pop(0)) for _ in self._graph.outputs]

    def _resume(self, operands: Sequence[HostTensor]) -> None:
        facts, arrays = self._restored
        self._start = facts.get("start", self._first)
        self._values.update(enumerate(operands))
        self._values.update((int(key), arrays.pop(key)) for key in facts.get("values", ()))

    def _state(self) -> Saved:
        made = {str(number): x for number, x in self._values.items() if number >= self._first}
        return Saved({"start": self._start, "values": list(made)}, made)

    def _compute(self, wanted: Sequence[int]) -> list[Array]:
        values, device = self._values, self._device
        new = [number for number in dict.fromkeys(wanted) if number not in values]
        if not new:
            return [values[number] for number in wanted]
        part, inputs = part_of(self._graph, self._start, new)
        with current(device):
            values.update({number: move(values[number], device) for number in inputs})
            made = dict(zip(new, self._fusion.load(part, device)(*map(values.get, inputs))))
            move(move(np.zeros(()), device), None)  # A launch returns before the work is done.
        return [made[number] if number in made else values[number] for number in wanted]

    def _run_einsum(self, done: int, work: int) -> HostTensor:
        primitive, operands, form = self._graph.steps[self._start - self._first]
        equation, options = cast(Einsum, primitive).call
        forms = tuple(map(self._graph.forms.__getitem__, operands))
        spec = ContractionSpec(equation, forms, form.dtype, read_options_and_strategy(options))
        # A search with a time limit may find another order, for which the checkpoint is of no use.
        if order := self._restored.facts.get("order"):
            spec = spec._replace(options=spec.options._replace(optimize=read_strategy(order)))
        cost = contraction_cost(spec)
        rest = self._state()
        rest.facts["order"] = cost.order.to_dict()
        shares = Fraction(done, self._total), Fraction(work, self._total)
        progress = EinsumProgress(self._journal, self._restored, *shares, rest)
        self._restored = Saved({}, {})
        spec, _ = with_headroom(spec, cost, self._headroom)
        return contract_in_job(spec, cost.order, self._compute(operands), self._cluster, progress)[
            0
        ]
