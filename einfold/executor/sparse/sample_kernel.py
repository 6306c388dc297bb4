"""The CPU's kernel for a product of two sparse matrices at the entries of a third."""

from einfold.executor.cpu.emit import Function, Word, assemble, new_module
from einfold.executor.cpu.kernels.semirings import vectors_of
from einfold.executor.cpu.records import Job, Task, bytes_of
from einfold.executor.sparse.records import Rows, Sampling
from einfold.native.words import WORD
from einfold.planner.cpu.machine import ISAS
from einfold.planner.dtypes import read_dtype
from einfold.planner.semiring import SEMIRINGS


def build(isa: str, dtype: str, semiring: str, index_bytes: str) -> bytes:
    """An object file with `run_task(job, task, worker)`. A task is a range of rows.

    For each row a worker marks the wanted columns with their entries' numbers, and then goes
    through the row's terms. Marks that are left from other rows are outside this row's entries.
    """
    module, width = new_module(), int(index_bytes)
    module.isa = ISAS[isa]
    f = Function(module, "run_task", 3)
    job, at_task, worker = f.arguments
    v, task = vectors_of(f, read_dtype(dtype), SEMIRINGS[semiring], 1), f.read(Task, at_task)
    slots = job + bytes_of(Job)
    wanted, left, right = (f.read(Rows, slots + n * bytes_of(Rows)) for n in range(3))
    sampling = f.read(Sampling, slots + 3 * bytes_of(Rows))
    marks: Word = sampling.marks + worker * sampling.columns * WORD

    def index(array: Word, number: Word) -> Word:
        return (f.load if width == WORD else f.load_int)(array + number * width)

    def bounds(matrix: Rows, row: Word) -> tuple[Word, Word]:
        return index(matrix.pointers, row), index(matrix.pointers, row + 1)

    def mark_of(matrix: Rows, entry: Word) -> Word:
        return index(matrix.indices, entry) * WORD + marks

    for row in f.range(task.iteration, task.iteration_end):
        first, end = bounds(wanted, row)
        for entry in f.range(first, end):
            f.store(mark_of(wanted, entry), entry)
        start, stop = bounds(left, row)
        for outer in f.range(start, f.select(end > first, stop, start)):
            weight = v.load(left.values + outer * v.itemsize)
            for inner in f.range(*bounds(right, index(left.indices, outer))):
                entry = f.load(mark_of(right, inner))
                with f.when((entry >= first) & (entry < end)):
                    term = v.multiply(weight, v.load(right.values + inner * v.itemsize))
                    total = wanted.values + entry * v.itemsize
                    v.store(total, v.add(v.load(total), term))
                    f.store(sampling.has_term + entry * WORD, 1)
        for entry in f.range(first, end):  # Of duplicates, only the last was marked.
            marked = f.load(mark_of(wanted, entry))
            v.store(wanted.values + entry * v.itemsize, v.load(wanted.values + marked * v.itemsize))
            f.store(sampling.has_term + entry * WORD, f.load(sampling.has_term + marked * WORD))
    f.leave()
    return assemble(module, module.isa.llvm_cpu, module.isa.llvm_features)
