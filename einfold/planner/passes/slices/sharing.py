"""Slices that no limit asks for: to share a problem among machines, or to save it half-way."""

from math import log2, prod

from einfold.planner.arithmetic import divide_up
from einfold.planner.passes.slices.estimate import Estimator
from einfold.planner.passes.slices.overheads import longest_chunk, overheads_of
from einfold.planner.passes.slices.split import Sliceable, Widths

_LEAST_MULTIPLY_ADDS = 10**9  # Less is done before a scheduler could hand it out.
_SLICES_WANTED = 256  # Two for each thread of a mid-sized cluster.
_MOST_REPEATED = log2(1.2)


def widths_to_share(source: Sliceable) -> Widths:
    """Labels of the costliest step, for as long as they repeat little work. Each has its full
    width, so that a worker runs its share in one chunk."""
    sizes = source.problem.sizes
    step = max(source.problem.pairings, key=lambda each: each.terms(sizes))
    if step.terms(sizes) < _LEAST_MULTIPLY_ADDS:
        return {}
    estimator = Estimator(source)
    chosen, most = estimator.unsliced, estimator.cost(estimator.unsliced) + _MOST_REPEATED
    free = {*step.batch, *step.rows, *step.columns, *step.summed} - source.whole
    least = source.narrowest(free)
    while free and prod([sizes[label] for label in chosen.widths]) < _SLICES_WANTED:
        work = {
            label: estimator.cost(estimator.changed(chosen, label, least[label]))
            for label in sorted(free)
        }
        label = min(work, key=lambda n: (round(work[n], 2), n not in source.kept, -sizes[n]))
        if work[label] > most:
            break
        chosen = estimator.changed(chosen, label, least[label])
        free.remove(label)
    return {label: sizes[label] for label in chosen.widths}


def shortened(source: Sliceable, widths: Widths, backend: str) -> Widths:
    """Widths whose chunks take a second or two at most, as far as that adds little time."""
    estimator, sizes = Estimator(source), source.problem.sizes
    chosen, overheads = estimator.of(widths), overheads_of(backend == "cuda")
    most = estimator.time(chosen, overheads) + _MOST_REPEATED
    while estimator.longest_chunk(chosen) > log2(longest_chunk(source.problem, backend)):
        now = [chosen.widths.get(label, size) for label, size in enumerate(sizes)]
        step = max(source.problem.pairings, key=lambda each: each.terms(now))
        free = {*step.batch, *step.rows, *step.columns, *step.summed} - source.whole
        options = [
            estimator.changed(chosen, label, max(divide_up(now[label], 2), least))
            for label, least in source.narrowest(sorted(free)).items()
            if now[label] > least
        ]
        times = [estimator.time(option, overheads) for option in options]
        if not times or min(times) > most:
            break
        chosen = options[times.index(min(times))]
    return chosen.widths
