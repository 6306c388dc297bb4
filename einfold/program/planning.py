"""Before a graph runs: take out common factors, order its contractions, and share their steps."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, cast

from einfold.options import ByLabel
from einfold.planner.dtypes import DType
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import path_from_tree
from einfold.program.custom import without_custom_rules
from einfold.program.einsums import tree_of
from einfold.program.factoring import factored
from einfold.program.graph import Graph, GraphStep, repeat, trace
from einfold.program.primitives.contracting import Contracting
from einfold.program.primitives.einsum import Einsum
from einfold.program.products import with_products_in_sums
from einfold.program.sharing import reordered, shared_steps
from einfold.program.tracer import Tracer
from einfold.program.trees import Dissection, dissect


def with_defaults(graph: Graph, defaults: Mapping[str, Any]) -> Graph:
    """`defaults` are options for every contraction that does not set them itself."""
    steps = (
        step._replace(primitive=replace(own, options=ByLabel({**defaults, **own.options})))
        if isinstance(own := step.primitive, Contracting)
        else step
        for step in graph.steps
    )
    return graph._replace(steps=tuple(steps)) if defaults else graph


def planned(graph: Graph, defaults: Mapping[str, Any], rewrites: bool = True) -> Graph:
    """Unless it `rewrites`, no factor is taken out and no step shared, which would store more."""
    graph = with_defaults(without_custom_rules(graph), defaults)
    graph = with_products_in_sums(graph)
    graph = factored(graph) if rewrites else graph
    forms, steps = graph.forms, list(graph.steps)
    dissections: dict[int, Dissection] = {}
    known: dict[Hashable, int] = {}
    for number, (primitive, operands, form) in enumerate(graph.steps):
        if not isinstance(primitive, Contracting):
            continue
        if len(operands) > 1 and not primitive.is_limited:
            tree: Tree = ((0, 1),)
            if len(operands) > 2:
                tree = tree_of(primitive.call, [forms[n] for n in operands])
                primitive = replace(primitive, path=path_from_tree(tree))
            # Sharing a step may swap its factors, which Python objects do not allow.
            if rewrites and isinstance(primitive, Einsum) and form.dtype.kind != "O":
                dissections[number] = dissect(primitive, tree, operands, known)
        steps[number] = steps[number]._replace(primitive=primitive)
    free = _free_to_share(graph, dissections)
    for number, dissection in reordered(dissections, free, known).items():
        primitive, operands, form = steps[number]
        path = path_from_tree(dissection.tree)
        steps[number] = GraphStep(replace(cast(Einsum, primitive), path=path), operands, form)
        dissections[number] = dissection
    cuts = dict(zip(dissections, shared_steps(list(dissections.values()))))

    def function(*inputs: Tracer) -> list[Tracer]:
        values = list(inputs)
        for number, step in enumerate(steps):
            operands = [values[n] for n in step.operands]
            if shared := cuts.get(number):
                values.append(dissections[number].cut(shared, *operands))
            else:
                values.append(repeat(step, operands))
        return [values[number] for number in graph.outputs]

    return trace(function, graph.inputs).graph


def _free_to_share(graph: Graph, numbers: Collection[int]) -> dict[int, DType]:
    """The einsums whose order nobody asked for, and that have two operands that others have."""
    uses = Counter(operand for n in numbers for operand in set(graph.steps[n].operands))
    free = {}
    for number in numbers:
        primitive, operands, form = graph.steps[number]
        einsum = cast(Einsum, primitive)
        if operands[2:] and einsum.has_best_order and sum(uses[n] > 1 for n in operands) > 1:
            free[number] = form.dtype
    return free
