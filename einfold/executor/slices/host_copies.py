"""Copies within the host's memory, on all its cores. One copies far slower than a GPU's bus."""

from threading import Lock

from einfold.cache import MIB, cached
from einfold.executor.backend import Array, ArrayForm, Runner
from einfold.executor.backends import get_backend
from einfold.planner.dtypes import is_numpy_only
from einfold.planner.lowering import Problem
from einfold.planner.passes.commands import View, copy_problem

_BYTES_WORTH_ALL_CORES = MIB // 4


def copy_on_all_cores(source: Array, target: Array, turn: Lock) -> bool:
    """Returns whether the CPU's kernels took it. Callers who share a `turn` wait for each other,
    since only one at a time gets the cores."""
    dtype = target.dtype
    is_readable = (x.dtype == dtype and x.flags.aligned for x in (source, target))
    if target.size * dtype.itemsize < _BYTES_WORTH_ALL_CORES or not all(is_readable):
        return False
    runner = _copier(*(ArrayForm(x.shape, x.strides, dtype) for x in (source, target)))
    if runner:
        with turn:
            runner.run([source], target)
    return bool(runner)


@cached(MIB, lambda runner, *_: runner.nbytes if runner else 0)
def _copier(source: ArrayForm, target: ArrayForm) -> Runner | None:
    cpu, dtype = get_backend("cpu"), target.dtype
    if not dtype.isnative or is_numpy_only(dtype) or cpu.storage_dtype(dtype) != dtype:
        return None
    if any(stride % dtype.itemsize for stride in (*source.strides, *target.strides)):
        return None
    read, written = (
        View(0, dtype, 0, form.shape, tuple(stride // dtype.itemsize for stride in form.strides))
        for form in (source, target)
    )
    return cpu.load(
        cpu.lower(copy_problem(read, written, Problem((), (), (), dtype, None, "highest")))
    )
