"""A graph as text, a step on each line."""

from collections.abc import Sequence

from einfold.executor.backend import Array
from einfold.program.graph import Graph
from einfold.program.primitive import Primitive
from einfold.program.primitives.contracting import Contracting


def render(graph: Graph, constants: Sequence[Array]) -> str:
    origins = ["input"] * (len(graph.inputs) - len(constants))
    origins += ["constant" if array.ndim else f"constant {array}" for array in constants]
    for primitive, operands, _ in graph.steps:
        arguments = [*(f"%{number}" for number in operands), *_parameters(primitive)]
        origins.append(f"{primitive.name}({', '.join(arguments)})")
    lines = [
        f"%{n}: {form} = {origin}" for n, (form, origin) in enumerate(zip(graph.forms, origins))
    ]
    return "\n".join([*lines, f"return {', '.join(f'%{number}' for number in graph.outputs)}"])


def _parameters(primitive: Primitive) -> list[str]:
    if not isinstance(primitive, Contracting):
        return [f"{name}={value}" for name, value in vars(primitive).items()]
    equation, options = primitive.call
    return [repr(equation), *(f"{k}={v!r}" for k, v in options.items() if v != "sum-product")]
