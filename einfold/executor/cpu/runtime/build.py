"""From the runtime's emitters to machine code."""

from einfold.executor.cpu.emit import assemble, new_module
from einfold.executor.cpu.runtime.entry import emit_entries
from einfold.executor.cpu.runtime.execute import emit_execute
from einfold.executor.cpu.runtime.fetch import emit_fetch
from einfold.executor.cpu.runtime.graphs import emit_graphs
from einfold.executor.cpu.runtime.job import emit_is_interrupted
from einfold.executor.cpu.runtime.memory import emit_allocator
from einfold.executor.cpu.runtime.nests import emit_run_task
from einfold.executor.cpu.runtime.pool import emit_pool


def build() -> bytes:
    module = new_module()
    emit_is_interrupted(module)
    emit_fetch(module)
    emit_run_task(module)
    emit_pool(module)
    emit_allocator(module)
    emit_execute(module)
    emit_entries(module)
    emit_graphs(module)
    return assemble(module)
