"""Einsums with quantized operands. Each is a program, which unpacks a piece at a time."""

from collections.abc import Sequence
from typing import Any

from einfold.engine.template import Template
from einfold.options import ByLabel
from einfold.program import contracting
from einfold.program.compiled import CompiledGraph
from einfold.program.functions import Function
from einfold.program.pytree import PyTree, flatten
from einfold.program.tracer import Packed, Tracer, as_array, as_tracer


def as_program(
    template: Template, operands: Sequence[Any]
) -> tuple[CompiledGraph, list[Any], tuple[()], ByLabel]:
    """The arguments of `run_graph`. The einsum's limit on memory becomes the program's, so that it
    holds for the unpacked weights too."""
    leaves: list[Any] = []
    pytree = flatten(tuple(x if isinstance(x, Packed) else as_array(x) for x in operands), leaves)
    limit, options = template.options.memory_limit, template.options._replace(memory_limit=None)
    function = Function(_einsum, (pytree, template.equation, template.dtype, options))
    return (
        function.compiled_for(leaves),
        leaves,
        (),
        ByLabel({"memory_limit": limit} if limit else {}),
    )


def _einsum(pytree: PyTree, equation: Any, dtype: Any, options: Any, *leaves: Any) -> list[Tracer]:
    operands = list(map(as_tracer, pytree.filled(iter(leaves))))
    return [contracting.einsum(equation, operands, dtype, options)]
