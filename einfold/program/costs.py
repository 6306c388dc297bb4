"""What a planned graph needs, worked out before anything is allocated."""

from collections import Counter
from functools import cache

from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT
from einfold.planner.plan import Plan, effort_of
from einfold.program.einsums import plan_of
from einfold.program.execution import Lifetimes
from einfold.program.graph import Graph
from einfold.program.primitives.contracting import Contracting


def plans_of(graph: Graph) -> dict[int, Plan]:
    """The plan of each contraction, by its step's position."""
    forms, plan_for = graph.forms, cache(lambda primitive, given: plan_of(primitive.call, given))
    return {
        at: plan_for(primitive, tuple(forms[n] for n in operands))
        for at, (primitive, operands, _) in enumerate(graph.steps)
        if isinstance(primitive, Contracting)
    }


def multiply_adds_of(graph: Graph) -> dict[int, int]:
    """Of each contraction, by its step's position."""
    return {at: plan.multiply_adds for at, plan in plans_of(graph).items()}


def tally(graph: Graph, may_copy_outputs: bool = True) -> tuple[list[int], int]:
    """Each step's work in multiply-adds, and at most how many bytes are held at once, beyond the
    inputs and one row-major copy of the outputs. Unless it `may_copy_outputs`, those that no view
    stands between are taken to be that copy."""
    forms, lifetimes, plans = graph.forms, Lifetimes(graph), plans_of(graph)
    delivered = () if may_copy_outputs else set(graph.outputs)
    work, held, peak = [], 0, 0
    freed_at: Counter[int] = Counter()
    for number, (primitive, operands, form) in enumerate(graph.steps, len(graph.inputs)):
        given = tuple(forms[n] for n in operands)
        elements, nbytes = primitive.cost(form, *given)
        work.append(elements * MULTIPLY_ADDS_PER_ELEMENT)
        nbytes -= min(nbytes, form.nbytes) * (number in delivered)
        kept = min(nbytes, form.nbytes) * (number not in delivered)
        if isinstance(primitive, Contracting):
            plan = plans[number - len(graph.inputs)]
            work[-1] += effort_of(plan) * primitive.runs
            # The plan is for dense operands, and a backend may have to copy a view.
            views = {n for n in operands if lifetimes.owners[n] != n}
            nbytes += plan.peak_bytes + sum(forms[n].nbytes for n in views)
        peak = max(peak, held + nbytes)
        freed_at[lifetimes.ends[lifetimes.owners[number]]] += kept
        held += kept - freed_at.pop(number, 0)
    return work, peak
