"""An allocator for large results, given to NumPy through its `PyDataMem_Handler` hook.

It starts them on a cache line, so that no vector store straddles two. And it keeps the memory of
the last few that were freed: the system clears fresh pages one fault at a time, which can take
longer than the contraction that fills them.
"""

import sys
from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.records import Field, bytes_of
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CACHE_LINE, RECYCLED_BYTES

_SPARES = 8
_MOST_EXCESS = 2  # Sizes drift, so a result may take a block of up to this many times its bytes.
_PAGE_BYTES, _HUGE_PAGE_BYTES = 2**12, 2**21
_MADV_HUGEPAGE = 14


class _Spare(NamedTuple):
    block: Field
    size: Field


def emit_allocator(module: ir.Module) -> None:
    """The hook's four functions, and `free_spares()`."""
    _emit_allocate(module)
    _emit_release(module)
    f = Function(module, "free_spares", 0)
    _lock(f)
    for number in f.range(0, _SPARES):
        f.call("free", f.read(_Spare, _spare(f, number)).block)
        f.write(_spare(f, number), _Spare(0, 0))
    _unlock(f)
    f.leave()
    f = Function(module, "allocate_zeros", 3)
    f.leave(f.call("calloc", *f.arguments[1:]))
    f = Function(module, "reallocate", 3)
    f.leave(f.call("realloc", *f.arguments[1:]))


def _emit_allocate(module: ir.Module) -> None:
    f = Function(module, "allocate", 2)
    _, size = f.arguments
    best, least = f.variable(0), f.variable(size * _MOST_EXCESS + _PAGE_BYTES)
    _lock(f)
    for number in f.range(0, _SPARES):
        spare = f.read(_Spare, _spare(f, number))
        with f.when(spare.block.differs(0) & (spare.size >= size) & (spare.size < least.value)):
            best.value, least.value = _spare(f, number), spare.size
    with f.when(best.value):
        taken = f.read(_Spare, best.value).block
        f.write(best.value, _Spare(0, 0))
        _unlock(f)
        f.leave(taken)
    _unlock(f)
    at_block = f.local(WORD)
    with f.when(f.call_int("posix_memalign", at_block, CACHE_LINE, size)):
        f.leave(0)
    block = f.load(at_block)
    if sys.platform == "linux":
        with f.when(size >= 2 * _HUGE_PAGE_BYTES):
            first_page = (block + _PAGE_BYTES) & -_PAGE_BYTES
            f.call("madvise", first_page, size - _PAGE_BYTES, _MADV_HUGEPAGE)
    f.leave(block)


def _emit_release(module: ir.Module) -> None:
    """The block goes to the front. Older ones move back, for as long as they fit."""
    f = Function(module, "release", 3)
    block = f.arguments[1]
    size = f.call("malloc_size" if sys.platform == "darwin" else "malloc_usable_size", block)
    # NumPy has reallocated a block that has lost its alignment.
    with f.when((size > RECYCLED_BYTES) | (block % CACHE_LINE).differs(0)):
        f.leave(f.call("free", block))
    total, moving = f.variable(size), _Spare(f.variable(block), f.variable(size))
    _lock(f)
    for number in f.range(0, _SPARES):
        older = f.read(_Spare, _spare(f, number))
        f.write(_spare(f, number), _Spare(moving.block.value, moving.size.value))
        for fits in f.either(total.value + older.size <= RECYCLED_BYTES):
            moving.block.value, moving.size.value = older if fits else (0, 0)
            if fits:
                total.value += older.size
            else:
                f.call("free", older.block)
    _unlock(f)
    f.leave(f.call("free", moving.block.value))


def _lock(f: Function) -> None:
    """Free-threaded Python calls the hook from several threads at once. A fork cannot come
    between this and `_unlock`, since it waits until every thread has left such calls."""
    for _ in f.while_(lambda: f.atomic("xchg", f.shared("spares_lock"), 1)):
        f.call("sched_yield")


def _unlock(f: Function) -> None:
    f.atomic("xchg", f.shared("spares_lock"), 0)


def _spare(f: Function, number: Word) -> Word:
    return f.shared("spares", _SPARES * bytes_of(_Spare)) + number * bytes_of(_Spare)
