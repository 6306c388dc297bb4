"""The sources of specialised kernels, in which sizes and strides are constants."""

from collections.abc import Container, Mapping
from itertools import accumulate

from einfold.executor.cuda.definitions import (
    constant_definitions,
    index_types,
    offsets_function,
    stored_type,
    type_definitions,
    unit,
)
from einfold.executor.cuda.source import Source
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.fused import Fused
from einfold.planner.cuda.fused_steps import FusedStep
from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT, Loop, Loops, count, fits_32_bits, reach
from einfold.planner.cuda.specialise import Specialised
from einfold.planner.cuda.tiled import Tiled
from einfold.planner.cuda.tiles import holds_halves

_SIDES = {"LEFT": LEFT, "RIGHT": RIGHT, "RESULT": RESULT}
_TILE = ("TILE_ROWS", "TILE_COLUMNS", "TILE_TERMS")


def step_source(kernel: Specialised, unaligned: Container[int] = ()) -> Source:
    """The `unaligned` ones of `LEFT`, `RIGHT` and `RESULT` may start at any element."""
    if isinstance(kernel, Direct):
        template, lines, shared_bytes = "direct.cu", _direct(kernel, unaligned), 0
    elif isinstance(kernel, Tiled):
        template, lines, shared_bytes = "tiled.cu", _tiled(kernel, unaligned), kernel.shared_bytes
    else:
        template, lines, shared_bytes = "fused.cu", _fused(kernel, unaligned), kernel.shared_bytes
    head = [
        index_types(not fits_32_bits(_largest_index(kernel))),
        type_definitions(kernel.types),
        constant_definitions({"IS_SCALED": kernel.types.is_scaled}),
    ]
    return Source(template, "\n".join(head + lines), shared_bytes, is_general=False)


def _direct(kernel: Direct, unaligned: Container[int]) -> list[str]:
    constants = {
        "SPLITS": kernel.splits,
        "SPLIT_STRIDE": kernel.split_stride,
        "UNROLL": kernel.unroll,
        "THREADS": kernel.threads,
        "OUTPUT_LANES": kernel.output_lanes,
        "SUM_THREADS": kernel.sum_threads,
        "CHUNK": kernel.chunk,
    }
    for name, side in _SIDES.items():
        constants[f"{name}_WIDTH"] = 1 if side in unaligned else kernel.width(side)
    groups = {"outputs": kernel.outputs, "terms": kernel.terms, **_register_loops(kernel)}
    return _lines(constants, groups)


def _tiled(kernel: Tiled, unaligned: Container[int]) -> list[str]:
    in_halves = holds_halves(kernel.types, kernel.tensor_cores)
    constants: dict[str, int | str] = {
        "SPLITS": kernel.splits,
        "SPLIT_STRIDE": kernel.split_stride,
        "UNROLL": kernel.unroll,
        "UNIT": unit(kernel.tensor_cores, in_halves),
        **dict(zip(_TILE, kernel.tile)),
        **dict(zip(("ROW_WARPS", "COLUMN_WARPS", "TERM_WARPS"), kernel.warps)),
        "STEPS": kernel.steps,
        "AHEAD": kernel.ahead,
        "STAGES": kernel.stages,
        "BATCH_FIRST": kernel.batch_first,
        "ROWS_FIRST": kernel.rows_first,
        "ROW_PERIOD": kernel.row_period,
        "RESIDENT_BLOCKS": kernel.resident_blocks,
    }
    for (name, side), transfer in zip(_SIDES.items(), kernel.transfers):
        constants[f"{name}_ALONG_FIRST"] = transfer.along_first
        constants[f"{name}_WIDTH"] = 1 if side in unaligned else transfer.width
        constants[f"{name}_LANES"] = transfer.lanes
        constants[f"{name}_PITCH"] = transfer.pitch
    groups = {name: getattr(kernel, name) for name in ("batch", "rows", "columns", "terms")}
    return [f"using Held = {'Left' if in_halves else 'Value'};", *_lines(constants, groups)]


def _fused(kernel: Fused, unaligned: Container[int]) -> list[str]:
    constants = {
        "THREADS": kernel.threads,
        "BLOCKS": kernel.blocks,
        "RESIDENT_BLOCKS": kernel.resident_blocks,
        "STEP_COUNT": len(kernel.steps),
        "INCOMING_SIZE": kernel.incoming_size,
        "WORKING_SIZE": kernel.working_size,
        "LEFT_WIDTH": 1 if LEFT in unaligned else kernel.width(LEFT),
        "RESULT_WIDTH": 1 if RESULT in unaligned else kernel.width(RESULT),
    }
    lines = _lines(
        constants, {name: getattr(kernel, name) for name in ("tiles", "loads", "stores")}
    )
    names = [f"Step{at}" for at in range(len(kernel.steps))]
    starts = accumulate((step.matrix_size for step in kernel.steps), initial=0)
    for name, step, start in zip(names, kernel.steps, starts):
        lines += [f"struct {name} {{", *_fused_step(step, start), "};"]
    return [*lines, f"#define STEPS {', '.join(names)}"]


def _fused_step(step: FusedStep, matrix_start: int) -> list[str]:
    constants: dict[str, int | str] = {
        "UNIT": unit(step.tensor_cores),
        **dict(zip(_TILE, step.tile)),
        "ROW_WARPS": step.warps[0],
        "PITCH": step.pitch(LEFT),
        "MATRIX": matrix_start,
        "MATRIX_PITCH": step.pitch(RIGHT),
        "UNROLL": step.unroll,
        "WIDTH": step.width,
    }
    groups = {name: getattr(step, name) for name in ("rows", "columns", "terms")}
    right = stored_type(step.types.stored(RIGHT), step.types.value)
    return [f"using Right = {right};", *_lines(constants, groups)]


def _lines(constants: Mapping[str, int | str], groups: Mapping[str, Loops]) -> list[str]:
    """Each group of loops gets a constant for its length, and a function to its offsets."""
    lengths = {name.upper(): count(loops) for name, loops in groups.items()}
    functions = (offsets_function(name, loops) for name, loops in groups.items())
    return [constant_definitions({**constants, **lengths}), *functions]


def _register_loops(kernel: Direct) -> dict[str, Loops]:
    """Each tensor's part of a thread's tile, and the tile's loops with strides in registers."""
    loops = kernel.tile + kernel.tile_terms
    products = [[loop.size, 0, 0, 0] for loop in loops]
    groups = {}
    for name, side in _SIDES.items():
        order = sorted((abs(loop[side]), at) for at, loop in enumerate(loops) if loop[side])
        held = groups[f"{name.lower()}_held"] = tuple(loops[at] for _, at in order)
        for place, (_, at) in enumerate(order):
            products[at][side] = count(held[:place])
    return {**groups, "products": tuple(Loop(*fields) for fields in products)}


def _largest_index(kernel: Specialised) -> int:
    if isinstance(kernel, Fused):
        matrices = (reach(step.columns + step.terms, RIGHT) for step in kernel.steps)
        left, result = kernel.tiles + kernel.loads, kernel.tiles + kernel.stores
        return max(reach(left, LEFT), reach(result, RESULT), count(kernel.tiles), *matrices)
    loops = kernel.loops
    extents = [reach(loops, side) + kernel.splits * kernel.split_stride for side in _SIDES.values()]
    extents += [
        count(loop for loop in loops if bool(loop.result) == kept) for kept in (True, False)
    ]
    return max(extents)
