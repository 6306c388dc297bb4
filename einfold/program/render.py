"""A planned graph as text: what it costs, a step on each line, and the steps that run together."""

from collections.abc import Iterator, Sequence
from math import prod

from einfold.executor.backend import Array
from einfold.planner.render import format_bytes, format_count
from einfold.program.costs import multiply_adds_of
from einfold.program.prepared import Prepared
from einfold.program.primitive import Primitive
from einfold.program.primitives.contracting import Contracting


def render(prepared: Prepared, constants: Sequence[Array]) -> str:
    graph = prepared.planned
    work = multiply_adds_of(graph)
    total = sum(work.values())
    origins = ["input"] * (len(graph.inputs) - len(constants))
    origins += ["constant" if array.ndim else f"constant {array}" for array in constants]
    for at, (primitive, operands, _) in enumerate(graph.steps):
        arguments = [*(f"%{number}" for number in operands), *_parameters(primitive)]
        origins.append(f"{primitive.name}({', '.join(arguments)})")
        if work.get(at):
            origins[-1] += f"  # {format_count(work[at])} multiply-adds, {work[at] / total:.0%}"
    memory = format_bytes(prepared.peak_bytes)
    return "\n".join(
        [
            f"{format_count(total)} multiply-adds, {memory} working memory",
            *(f"%{n}: {form} = {each}" for n, (form, each) in enumerate(zip(graph.forms, origins))),
            f"return {', '.join(f'%{number}' for number in graph.outputs)}",
            *_fused_groups(prepared),
        ]
    )


def _parameters(primitive: Primitive) -> list[str]:
    if not isinstance(primitive, Contracting):
        return [f"{name}={value}" for name, value in vars(primitive).items()]
    equation, options = primitive.spelled(primitive.names)
    hidden = ("sum-product", ((0, 1),))
    return [repr(equation), *(f"{k}={v!r}" for k, v in options.items() if v not in hidden)]


def _fused_groups(prepared: Prepared) -> Iterator[str]:
    for run in prepared.runs:
        for operations, cuts, *_ in run.row_major.groups:
            if len(numbers := sorted({run.numbers[x.origin] for x in operations})) > 1:
                pieces = prod(cut.count for cut in cuts)
                yield f"{', '.join(f'%{n}' for n in numbers)} run together, in {pieces:,} pieces"
