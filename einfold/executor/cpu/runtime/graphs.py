"""Running an encoded graph: one launch after another, with no return to Python between them."""

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.graphs.records import (
    AXIS_BYTES,
    CONTRACT,
    EXTRA_SLOTS,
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
    Place,
    Position,
)
from einfold.executor.cpu.records import HEADER_BYTES, Header, Job, Task, bytes_of
from einfold.executor.cpu.runtime import objects
from einfold.executor.cpu.runtime.execute import keep_workspace, start_job, take_workspace
from einfold.executor.cpu.runtime.job import is_interrupted, must_stop
from einfold.executor.cpu.runtime.objects import bytes_data, known_object, read_array, tuple_item
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CACHE_LINE

_PLACE_BYTES = bytes_of(Place) + bytes_of(Position)


def emit_graphs(module: ir.Module) -> None:
    _emit_locate(module)
    _emit_run_map(module)
    _emit_run_pieces(module)
    _emit_run_launches(module)
    _emit_run_graph(module)


def _emit_locate(module: ir.Module) -> None:
    """`locate(places, end, slots, position, addresses)` writes an address for each place."""
    f = Function(module, "locate", 5)
    places, end, slots, at_position, addresses = f.arguments
    position, written = f.read(Position, at_position), f.variable(addresses)
    for at_place in f.range(places, end, _PLACE_BYTES):
        slot, address = f.read(Place, at_place)
        for index, step in zip(position, f.read(Position, at_place + bytes_of(Place))):
            address += index * step
        f.store(written.value, f.load(slots + slot * WORD) + address)
        written.value += WORD
    f.leave()


def _emit_run_map(module: ir.Module) -> None:
    """`run_map(graph, launch, slots, position)`"""
    f = Function(module, "run_map", 4)
    graph, at_launch, slots, position = f.arguments
    launch, starts, addresses = f.read(Launch, at_launch), *map(f.local, [MOST_ARRAYS * WORD] * 2)
    f.call("locate", graph + launch.places, graph + launch.places_end, slots, position, starts)
    head, inner = f.read(Map, graph + launch.code), graph + launch.code + bytes_of(Map)
    rows = inner + AXIS_BYTES
    for repeat in f.range(0, head.repeats):
        now, rest = (
            [f.variable(f.load(starts + n * WORD)) for n in range(MOST_ARRAYS)],
            f.variable(repeat),
        )
        for axis in f.range(rows + AXIS_BYTES, graph + head.axes_end, AXIS_BYTES):
            for n, address in enumerate(now, 1):
                address.value += rest.value % f.load(axis) * f.load(axis + n * WORD)
            rest.value //= f.load(axis)
        for _ in f.range(0, f.select(head.takes_rows, 1, f.load(rows))):
            f.write(addresses, [address.value for address in now])
            f.call(head.loop, head.context, addresses, inner, inner + WORD, head.data)
            for n, address in enumerate(now, 1):
                address.value += f.load(rows + n * WORD)
    f.leave()


def _scratch(f: Function, graph: Word, launch: Launch, slots: Word, position: Word) -> Word:
    found, end = f.local(WORD), graph + launch.places_end
    f.call("locate", end - _PLACE_BYTES, end, slots, position, found)
    return f.load(found)


def _contraction_job(f: Function, graph: Word, launch: Launch, slots: Word, position: Word) -> Word:
    job, end = _scratch(f, graph, launch, slots, position), graph + launch.places_end - _PLACE_BYTES
    # The result's slot follows the operands', as its place does.
    f.call("locate", graph + launch.places, end, slots, position, job + bytes_of(Job))
    start_job(f, job, graph + launch.code, graph + launch.factors)
    return job


def _emit_run_pieces(module: ir.Module) -> None:
    """`run_pieces(job, task, worker)`. The graph's address and that of its slots follow the job."""
    f = Function(module, "run_pieces", 3)
    job, at_task, worker = f.arguments
    graph, slots = (f.load(job + bytes_of(Job) + n * WORD) for n in range(2))
    task, position = f.read(Task, at_task), f.local(bytes_of(Position))
    _, second, third, edge = f.read(Pieces, f.read(Job, job).program + HEADER_BYTES)
    for piece in f.range(task.piece, task.piece_end):
        with f.when(is_interrupted(f, job, worker)):
            f.leave()
        indices = piece // third // second, piece // third % second, piece % third
        f.write(position, Position(*indices, task.iteration, worker))
        table = graph + f.select(indices[-1].equals(third - 1), edge, 0)
        for at_launch in f.range(table + task.nests, table + task.nests_end, bytes_of(Launch)):
            launch = f.read(Launch, at_launch)
            with f.when(launch.kind.equals(MAP)):
                f.call("run_map", graph, at_launch, slots, position)
            with f.when(launch.kind.equals(CONTRACT)):
                f.call("run_alone", _contraction_job(f, graph, launch, slots, position))
    f.leave()


def _emit_run_launches(module: ir.Module) -> None:
    """`run_launches(graph, slots)`, which returns 1 if an exception is set."""
    f = Function(module, "run_launches", 2)
    graph, slots = f.arguments
    head, position = f.read(GraphHeader, graph), f.local(bytes_of(Position))
    f.write(position, [0] * len(Position._fields))
    for at_launch in f.range(graph + head.launches, graph + head.launches_end, bytes_of(Launch)):
        launch, job = f.read(Launch, at_launch), f.variable(0)
        with f.when(launch.kind.equals(MAP)):
            f.call("run_map", graph, at_launch, slots, position)
        with f.when(launch.kind.equals(CONTRACT)):
            job.value = _contraction_job(f, graph, launch, slots, position)
        with f.when(launch.kind.equals(PIECES)):
            job.value = _scratch(f, graph, launch, slots, position)
            fields = f.fields(Job, job.value)
            f.store(fields.program, graph + launch.code)
            f.store(fields.run_task, f.address_of("run_pieces"))
            f.write(job.value + bytes_of(Job), [graph, slots])
            f.store(fields.taken, job.value + bytes_of(Job) + 2 * WORD)
        with f.when(job.value):
            with f.when(f.call("run_job", job.value)):
                f.leave(1)
            # A job looks for signals only if it is long, and this may be one of many short ones.
            is_large = f.read(Header, graph + launch.code).releases_gil
            with f.when(is_large), f.when(must_stop(f)):
                f.leave(1)
    f.leave(0)


def _emit_run_graph(module: ir.Module) -> None:
    """The built-in `run_graph(inputs)`. It declines inputs that lack the closure's signature."""
    f = Function(module, "run_graph", 3)
    allocator, signature, code, dtypes, constants = (
        tuple_item(f, f.arguments[0], position) for position in range(5)
    )
    arrays, graph = f.load(f.arguments[1]), bytes_data(code)
    with f.when(f.call("has_signature", arrays, known_object(f, "none"), 0, signature).equals(0)):
        objects.leave_with_none(f)
    head, count = f.read(GraphHeader, graph), objects.length(f, arrays)
    slot_bytes = (head.inputs + head.outputs + EXTRA_SLOTS) * WORD
    memory = take_workspace(f, slot_bytes + CACHE_LINE + head.workspace_bytes, failure=0)
    slots = read_array(f, memory).data
    for position in f.range(0, count):
        f.store(slots + position * WORD, read_array(f, tuple_item(f, arrays, position)).data)
    for position in f.range(count, head.inputs):
        constant = tuple_item(f, constants, position - count)
        f.store(slots + position * WORD, read_array(f, constant).data)
    extra = slots + (head.inputs + head.outputs) * WORD
    f.store(extra + WORKSPACE_SLOT * WORD, (slots + slot_bytes + CACHE_LINE) & -CACHE_LINE)
    f.store(extra + LITERALS_SLOT * WORD, graph + head.literals)

    outputs, usual = f.variable(f.call("PyTuple_New", head.outputs)), f.variable(0)

    def drop_outputs() -> None:
        f.call("Py_DecRef", outputs.value)
        outputs.value = 0

    with f.when(head.has_large_outputs):
        usual.value = f.call("einfold_set_allocator", allocator)
    for position in f.range(0, head.outputs):
        with f.when(outputs.value):
            form = f.read(OutputForm, graph + head.output_forms + position * bytes_of(OutputForm))
            dtype = objects.owned(f, tuple_item(f, dtypes, position))
            made = objects.new_array(f, dtype, form.rank, graph + form.shape, 0)
            for exists in f.either(made):
                if exists:
                    f.store(slots + (head.inputs + position) * WORD, read_array(f, made).data)
                    f.call("PyTuple_SetItem", outputs.value, position, made)
                else:
                    drop_outputs()
    with f.when(usual.value):
        error = [f.local(WORD) for _ in range(3)]  # No exception may be set during that call.
        f.call("PyErr_Fetch", *error)
        f.call("Py_DecRef", f.call("einfold_set_allocator", usual.value))
        f.call("Py_DecRef", usual.value)
        f.call("PyErr_Restore", *map(f.load, error))
    with f.when(outputs.value), f.when(f.call("run_launches", graph, slots)):
        drop_outputs()
    keep_workspace(f, memory)
    f.leave(outputs.value)
