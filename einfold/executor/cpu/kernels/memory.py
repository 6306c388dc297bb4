"""An allocator for large results, given to NumPy through its `PyDataMem_Handler` hook.

It starts them on a cache line, so that no vector store straddles two. And it keeps the memory of
the last very large result that was freed: the system clears fresh pages one fault at a time, which
can take longer than the contraction that fills them.
"""

import sys

from llvmlite import ir

from einfold.executor.cpu.kernels.emit import Function
from einfold.executor.cpu.records import WORD
from einfold.planner.cpu.machine import CACHE_LINE

_LEAST_SPARE_BYTES = 2**24  # `malloc` recycles smaller blocks by itself.
_MOST_SPARE_BYTES = 2**29
_PAGE_BYTES, _HUGE_PAGE_BYTES = 2**12, 2**21
_MADV_HUGEPAGE = 14


def emit_allocator(module: ir.Module) -> None:
    """The hook's four functions. NumPy calls them with the GIL held."""
    f = Function(module, "allocate", 2)
    _, size = f.arguments
    spare, spare_size = f.shared("spare"), f.shared("spare_size")
    with f.when((f.load(spare_size) >= size) & (f.load(spare_size) <= size + size // 8)):
        f.store(spare_size, 0)
        f.leave(f.atomic("xchg", spare, 0))
    at_block = f.local(WORD)
    with f.when(f.call_int("posix_memalign", at_block, CACHE_LINE, size)):
        f.leave(0)
    block = f.load(at_block)
    if sys.platform == "linux":
        with f.when(size >= 2 * _HUGE_PAGE_BYTES):
            f.call(
                "madvise", (block + _PAGE_BYTES) & -_PAGE_BYTES, size - _PAGE_BYTES, _MADV_HUGEPAGE
            )
    f.leave(block)

    f = Function(module, "allocate_zeros", 3)
    f.leave(f.call("calloc", *f.arguments[1:]))

    f = Function(module, "reallocate", 3)
    f.leave(f.call("realloc", *f.arguments[1:]))

    f = Function(module, "release", 3)
    _, block, size = f.arguments
    with f.when((size >= _LEAST_SPARE_BYTES) & (size <= _MOST_SPARE_BYTES)):
        f.store(f.shared("spare_size"), size)
        f.leave(f.call("free", f.atomic("xchg", f.shared("spare"), block)))
    f.leave(f.call("free", block))
