"""What a planned graph needs, worked out before anything is allocated."""

from collections import Counter
from functools import cache

from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT
from einfold.planner.plan import effort_of
from einfold.program.einsums import plan_of
from einfold.program.execution import Lifetimes
from einfold.program.graph import Graph
from einfold.program.primitives.contracting import Contracting


def tally(graph: Graph) -> tuple[list[int], int]:
    """Each step's work in multiply-adds, and at most how many bytes are held at once, beyond the
    inputs and one row-major copy of the outputs."""
    forms, lifetimes = graph.forms, Lifetimes(graph)
    plan_for = cache(lambda primitive, given: plan_of(primitive.call, given))
    work, held, peak = [], 0, 0
    freed_at: Counter[int] = Counter()
    for number, (primitive, operands, form) in enumerate(graph.steps, len(graph.inputs)):
        given = tuple(forms[n] for n in operands)
        elements, nbytes = primitive.cost(form, *given)
        work.append(elements * MULTIPLY_ADDS_PER_ELEMENT)
        kept = min(nbytes, form.nbytes)
        if isinstance(primitive, Contracting):
            plan = plan_for(primitive, given)
            work[-1] += effort_of(plan) * primitive.runs
            # The plan is for dense operands, and a backend may have to copy a view.
            views = {n for n in operands if lifetimes.owners[n] != n}
            nbytes += plan.peak_bytes + sum(forms[n].nbytes for n in views)
        peak = max(peak, held + nbytes)
        freed_at[lifetimes.ends[lifetimes.owners[number]]] += kept
        held += kept - freed_at.pop(number, 0)
    return work, peak
