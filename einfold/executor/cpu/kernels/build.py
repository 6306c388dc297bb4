"""From the emitters to machine code."""

from llvmlite import binding, ir

from einfold.executor.cpu.kernels.entry import emit_entries
from einfold.executor.cpu.kernels.fetch import emit_fetch
from einfold.executor.cpu.kernels.job import emit_is_interrupted
from einfold.executor.cpu.kernels.memory import emit_allocator
from einfold.executor.cpu.kernels.nests import emit_run_task
from einfold.executor.cpu.kernels.packs import Pack
from einfold.executor.cpu.kernels.pool import emit_pool
from einfold.executor.cpu.kernels.tiles import Tile
from einfold.planner.cpu.machine import KINDS, Isa, pack_methods, tile_shapes
from einfold.planner.dtypes import DType, is_half, working_dtype


def build(isa: Isa, dtype: DType | None, target: binding.TargetMachine) -> bytes:
    """An object file with every kernel for `dtype`, or for None the code that runs them."""
    module = ir.Module()
    module.triple = target.triple
    if dtype is None:
        emit_is_interrupted(module)
        emit_fetch(module)
        emit_run_task(module)
        emit_pool(module)
        emit_allocator(module)
        emit_entries(module)
    else:
        for kind in () if is_half(dtype) else KINDS:  # Half precision is packed into float32.
            for height, width in tile_shapes(isa, dtype, kind):
                Tile(module, isa, dtype, kind, height, width)
        for inward in (True, False):
            for method in pack_methods(isa, isa.lanes(working_dtype(dtype)), inward):
                Pack(module, isa, dtype, method, inward)

    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    # The emitters have unrolled and vectorised by hand. More passes only lengthen the build.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(target, binding.PipelineTuningOptions()))
    code: bytes = target.emit_object(parsed)
    return code
