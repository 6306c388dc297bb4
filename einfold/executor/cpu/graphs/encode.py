"""Groups of operations as one list of words, which `runtime.graphs` runs."""

from collections.abc import Iterable, Sequence
from math import inf, prod

import numpy as np

from einfold.executor.cpu.backend import cpu_problem
from einfold.executor.cpu.graphs.loops import loop_of
from einfold.executor.cpu.graphs.records import (
    CONTRACT,
    LITERALS_SLOT,
    MAP,
    MOST_ARRAYS,
    PIECES,
    WORKSPACE_SLOT,
    GraphHeader,
    Launch,
    Map,
    OutputForm,
    Pieces,
    Position,
)
from einfold.executor.cpu.records import (
    HEADER_BYTES,
    Header,
    Job,
    Task,
    bytes_of,
    job_bytes,
)
from einfold.executor.cpu.runner import factors_record, loaded_program
from einfold.executor.graphs import problem_of
from einfold.native.words import WORD, from_bytes, to_bytes
from einfold.planner.arithmetic import round_up
from einfold.planner.cpu.machine import BYTES_WORTH_RECYCLING, CACHE_LINE
from einfold.planner.dtypes import working_dtype
from einfold.planner.form import Form
from einfold.planner.graphs.cuts import MOST_CUTS
from einfold.planner.graphs.operations import (
    SHORTEST_LOOP,
    Access,
    Group,
    Home,
    LoopAxis,
    Operation,
    merged_axes,
)
from einfold.planner.graphs.storage import Placed

_LONG_LOOP = 2**16  # Elements. Even uncut, it is a job of one piece, which lets go of the GIL.


class Encoder:
    """The workspace holds the shared buffers, then a group's job, then each worker's own memory."""

    def __init__(self, placed: Placed, inputs: int, outputs: Sequence[Form], workers: int) -> None:
        self._placed, self._inputs, self._outputs = placed, inputs, outputs
        self._workers, self._code = workers, bytearray(bytes_of(GraphHeader))
        self._programs: dict[tuple[Operation, int], tuple[int, int]] = {}
        self.workspace_bytes = placed.shared_bytes

    def graph(self, literals: bytes) -> bytes:
        launches = [word for group in self._placed.groups for word in self._group(group)]
        forms = [OutputForm(len(x.shape), self._add(x.shape)) for x in self._outputs]
        header = GraphHeader(
            *self._table(launches),
            self._inputs,
            len(forms),
            self._add(word for form in forms for word in form),
            self._add_bytes(literals),
            self.workspace_bytes,
            any(form.nbytes >= BYTES_WORTH_RECYCLING for form in self._outputs),
        )
        return to_bytes(list(header)) + self._code[bytes_of(GraphHeader) :]

    def _group(self, group: Group) -> list[int]:
        start, operation = self._placed.shared_bytes, group.operations[0]
        if not group.cuts and (operation.is_contraction or prod(operation.sizes) < _LONG_LOOP):
            code, scratch = self._code_of(operation, self._workers)
            self.workspace_bytes = max(self.workspace_bytes, start + scratch)
            return self._launch(group, 0, code, start, 0)
        has_edge = any(cut.size % cut.extent for cut in group.cuts)
        variants = [
            [
                self._code_of(operation._replace(sizes=group.piece_sizes(at, is_last)), 1)
                for at, operation in enumerate(group.operations)
            ]
            for is_last in (False, True)[: 1 + has_edge]
        ]
        job = self._place(self._extra_slot(WORKSPACE_SLOT), start)
        start += round_up(bytes_of(Job) + (2 + group.tasks) * WORD, CACHE_LINE)
        own = self._placed.private_bytes + max(n for each in variants for _, n in each)
        self.workspace_bytes = max(self.workspace_bytes, start + group.workers * own)
        launches = [
            [
                n
                for at, (code, _) in enumerate(each)
                for n in self._launch(group, at, code, start, own)
            ]
            for each in variants
        ]
        tables = list(map(self._table, launches))
        counts = [1] * (MOST_CUTS - len(group.cuts)) + [cut.count for cut in group.cuts]
        ends = [prod(counts) * n // group.tasks for n in range(group.tasks + 1)]
        tasks = (
            Task(*tables[0], ends[n], ends[n + 1], n, 0, group.tasks) for n in range(group.tasks)
        )
        first = HEADER_BYTES + bytes_of(Pieces)
        header = Header(first, group.tasks, group.workers, True, *[0] * 7)
        pieces = Pieces(counts[0], counts[1], counts[2], tables[-1][0] - tables[0][0])
        code = self._add([*header, *pieces, *(word for task in tasks for word in task)])
        return list(Launch(PIECES, code, *self._table(job), 0))

    def _launch(self, group: Group, at: int, code: int, start: int, own: int) -> list[int]:
        """Each worker has `own` bytes, from `start` on: its pieces, and then scratch memory."""
        operation, workspace = group.operations[at], self._extra_slot(WORKSPACE_SLOT)

        def place(access: Access, is_partial: bool = False) -> list[int]:
            home, nbytes, position = self._placed.buffers[access.buffer]
            if home is Home.PRIVATE:
                return self._place(workspace, start + position, worker=own)
            slot, offset = {
                Home.INPUT: (position, 0),
                Home.OUTPUT: (self._inputs + position, 0),
                Home.LITERAL: (self._extra_slot(LITERALS_SLOT), position),
                Home.SHARED: (workspace, position),
            }[home]
            steps = [access.strides[cut.labels[at]] * cut.extent for cut in group.cuts]
            return self._place(
                slot, offset + access.offset, steps, is_partial * nbytes // group.tasks
            )

        places = [word for access in operation.operands for word in place(access)]
        places += place(operation.result, group.sums_along_cuts(at))
        if not operation.is_contraction:
            return list(Launch(MAP, code, *self._table(places), 0))
        scratch = start + self._placed.private_bytes * bool(group.cuts)
        places += self._place(workspace, scratch, worker=own)
        factors = operation.function.alpha, int(operation.function.adds)
        record = factors_record(np.array(factors, working_dtype(operation.result.dtype)))
        return list(Launch(CONTRACT, code, *self._table(places), self._add_bytes(record)))

    def _code_of(self, operation: Operation, workers: int) -> tuple[int, int]:
        """Its place, and the bytes of scratch memory that it needs. Equal operations share it."""
        key = operation.anonymous, workers
        if key not in self._programs:
            is_map = not operation.is_contraction
            self._programs[key] = (self._map(operation), 0) if is_map else self._contraction(*key)
        return self._programs[key]

    def _contraction(self, operation: Operation, workers: int) -> tuple[int, int]:
        program = loaded_program(*cpu_problem(problem_of(operation), workers))
        head = Header(*from_bytes(program[:HEADER_BYTES]))
        scratch = job_bytes(head) + CACHE_LINE + head.workspace_bytes
        return self._add_bytes(program), round_up(scratch, CACHE_LINE)

    def _map(self, operation: Operation) -> int:
        function, sizes, accesses = operation.function, operation.sizes, operation.accesses
        dtypes = tuple(access.dtype for access in accesses)
        axes = [(size, tuple(x.strides[n] for x in accesses)) for n, size in enumerate(sizes)]
        if isinstance(function, str) and dtypes[-1].itemsize > WORD:  # It moves each half alone.
            axes.append((2, tuple(WORD * (dtype.itemsize > WORD) for dtype in dtypes)))
            dtypes = tuple(np.dtype(f"u{min(dtype.itemsize, WORD)}") for dtype in dtypes)
        axes = _nested([axis for axis in axes if axis[0] > 1], len(accesses))
        words = [n for size, each in axes for n in (size, *each, *[0] * (MOST_ARRAYS - len(each)))]
        end = len(self._code) + bytes_of(Map) + len(words) * WORD
        head = Map(*loop_of(function, dtypes), end, prod(size for size, _ in axes[2:]))
        return self._add([*head, *words])

    def _extra_slot(self, slot: int) -> int:
        return self._inputs + len(self._outputs) + slot

    @staticmethod
    def _place(
        slot: int, offset: int, cuts: Sequence[int] = (), task: int = 0, worker: int = 0
    ) -> list[int]:
        first, second, third = [*[0] * (MOST_CUTS - len(cuts)), *cuts]
        return [slot, offset, *Position(first, second, third, task, worker)]

    def _table(self, words: Iterable[int]) -> tuple[int, int]:
        return self._add(words), len(self._code)

    def _add(self, words: Iterable[int]) -> int:
        return self._add_bytes(to_bytes(list(words)))

    def _add_bytes(self, data: bytes) -> int:
        start = len(self._code)
        self._code += data + bytes(-len(data) % WORD)
        return start


def _nested(axes: list[LoopAxis], count: int) -> list[LoopAxis]:
    """At least two loops, the innermost first. Axes that lie as one in every array are one."""

    # The result leads, or else the array that varies along the most axes.
    leader = max((-1, *range(count - 1)), key=lambda n: sum(x[n] != 0 for _, x in axes))
    merged = merged_axes(sorted(axes, key=lambda axis: abs(axis[1][leader]) or inf))
    if merged and merged[0][0] < SHORTEST_LOOP:
        inner = next((axis for axis in merged if axis[0] >= SHORTEST_LOOP), merged[0])
        merged.insert(0, merged.pop(merged.index(inner)))

    def is_faster(axis: LoopAxis) -> bool:
        """Such an axis comes next, so that an array which is read across its lines uses them up."""
        return any(0 < abs(own) < abs(inner) for own, inner in zip(axis[1], merged[0][1]))

    merged[1:] = sorted(merged[1:], key=is_faster, reverse=True)
    return merged + [(1, (0,) * count)] * (2 - len(merged))
