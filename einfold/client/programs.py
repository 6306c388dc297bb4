"""From a function or a program and its operands to a request."""

from typing import Any

from einfold.adapters.arrays import as_array
from einfold.api.program import Program
from einfold.cache import MIB, cached
from einfold.client.calls import ResultFormat, attach, write_target
from einfold.client.handles import Handle, require_no_names
from einfold.client.tracing import capturing_handles
from einfold.executor.devices import common_device, is_cupy
from einfold.program.pytree import flatten
from einfold.program.recording import fitted, read_defaults, record
from einfold.program.stored import open_document
from einfold.schemas.binary import Encoded, encode
from einfold.schemas.footprint import footprint

# The graph in the key takes about as much as its document does.
_document = cached(32 * MIB, lambda document, *_: 2 * footprint(document))(open_document)


def program_request(
    fn: Any, operands: tuple[Any, ...], options: dict[str, Any], into: Any = None, **extra: Any
) -> tuple[Encoded, ResultFormat]:
    """The request for a program, whose constants go as tensors, like its operands."""
    defaults = read_defaults(options)
    leaves: list[Any] = []
    if isinstance(fn, Program):
        graph, constants, arguments, results = fn._recording
        leaves = arguments.leaves_of(operands, "the program's arguments")
        require_no_names(leaves)
    else:
        arguments = flatten(operands, leaves)
        require_no_names(leaves)
        with capturing_handles():
            graph, constants, _, results = record(fn, arguments, leaves)
        constants = tuple(
            x if isinstance(x, Handle) else as_array(x, "a captured array") for x in constants
        )
    for at, (leaf, form) in enumerate(zip(leaves, graph.inputs)):
        if not isinstance(leaf, Handle):  # That may be stale, so the server checks it.
            leaves[at] = as_array(fitted(leaf, form, at), f"input {at}")
    arrays = [leaf for leaf in leaves if not isinstance(leaf, Handle)]
    device = common_device([*arrays, *filter(is_cupy, constants)])
    entries, attached = attach([*leaves, *constants])
    request = {**defaults, "program": _document(graph, results), "operands": entries}
    if into is not None:
        targets = results.leaves_of(into, "into")
        request["into"] = [None if each is None else write_target(each) for each in targets]
    return encode(attached, request | extra), ResultFormat("C", device)
