"""A problem within a box of indices, such as one chunk or one task of a cluster.

Slicing `x` in `[x+k-1]` also crops the axis under that window, to the stretch that the box reads.
With 3 taps, the indices 4 to 7 of `x` read the elements 3 to 8, which neighbouring chunks share.
"""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter

from einfold.planner.bind import Labels, Network
from einfold.planner.lowering import Problem, Strides
from einfold.planner.pairing import Pairing, Windowing
from einfold.planner.passes.regions import Axis, Box, Terms
from einfold.planner.windows import Condition, Window


def read_windows(pairings: Sequence[Pairing]) -> list[Window]:
    """Each comes after the windows whose axes are its labels, as between filters in a row."""
    windows = {w.axis: w for step in pairings if step.windowing for w in step.windowing.read}
    if not windows:
        return []
    graph = {axis: [n for n in window.labels if n in windows] for axis, window in windows.items()}
    return [windows[axis] for axis in TopologicalSorter(graph).static_order()]


def followers(pairings: Sequence[Pairing]) -> dict[int, set[int]]:
    """For each label of a window that is read, the axes that are cropped when it is sliced."""
    found: dict[int, set[int]] = {}
    for window in reversed(read_windows(pairings)):
        for label in window.labels:
            found.setdefault(label, set()).update((window.axis, *found.get(window.axis, ())))
    return found


def with_axes(box: Box, windows: Sequence[Window], sizes: Sequence[int]) -> dict[int, range]:
    """The box, and the stretch that it reads of each of `read_windows`. One that it misses keeps
    its nearest element, for a boundary that clamps."""
    spans = dict(box)
    for window in windows:
        if not spans.keys().isdisjoint(window.labels):
            reach = _axis(window, sizes).reach(_completed(spans, window.labels, sizes))
            first, last = (min(max(at, 0), sizes[window.axis] - 1) for at in (reach[0], reach[-1]))
            spans[window.axis] = range(first, last + 1)
    return spans


def sizes_within(
    sizes: Sequence[int], widths: Mapping[int, int], windows: Sequence[Window] = ()
) -> list[int]:
    """The most that each label spans in a chunk of these widths."""
    within = [widths.get(label, size) for label, size in enumerate(sizes)]
    for window in windows:
        if any(within[label] < sizes[label] for label in window.labels):
            reach = _axis(window, sizes).reach(_completed({}, window.labels, within))
            within[window.axis] = min(len(reach), sizes[window.axis])
    return within


def restrict(problem: Problem, box: Box) -> Problem:
    """The problem over a box from `with_axes`. A label that is left with one index disappears."""
    if not box:
        return problem
    fixed = {label for label, span in box.items() if len(span) == 1}

    def free(labels: Iterable[int]) -> Labels:
        return tuple([label for label in labels if label not in fixed])

    def free_strides(strides: Strides) -> Strides:
        return {label: strides[label] for label in free(strides)}

    def shifted(terms: Terms, offset: int) -> Condition:
        offset += sum(times * box[label].start for label, times in terms if label in box)
        return Condition(tuple(term for term in terms if term[0] not in fixed), offset)

    def cropped(window: Window) -> Window:
        start = box[window.axis].start if window.axis in box else 0
        return Window(window.axis, *shifted(window.terms, window.offset - start), window.clamps)

    def moved(windowing: Windowing) -> Windowing:
        return windowing._replace(
            read=tuple(map(cropped, windowing.read)),
            conditions=tuple(shifted(*each) for each in windowing.conditions),
        )

    return problem._replace(
        sizes=tuple([len(box[n]) if n in box else size for n, size in enumerate(problem.sizes)]),
        operands=tuple(t._replace(strides=free_strides(t.strides)) for t in problem.operands),
        pairings=tuple(
            step._replace(
                batch=free(step.batch),
                rows=free(step.rows),
                columns=free(step.columns),
                summed=free(step.summed),
                windowing=step.windowing and moved(step.windowing),
            )
            for step in problem.pairings
        ),
        result=None if problem.result is None else free_strides(problem.result),
    )


def unsliceable(network: Network, pairings: Sequence[Pairing]) -> frozenset[int]:
    """The labels that are never sliced. Chunks of a window that is written would overlap in the
    result. Of a padded window only the longest label is sliced, so that few chunks differ."""
    sizes, whole = network.sizes, {*network.spread, *(w.axis for w in read_windows(pairings))}
    whole.update(w.axis for step in pairings if step.windowing for w in step.windowing.written)
    for window in network.windows:
        whole.add(window.axis)
        if window.axis in network.output or sizes[window.axis] == 1:
            whole.update(window.labels)
        elif _is_padded(window, sizes):
            whole.update(sorted(window.labels, key=sizes.__getitem__)[:-1])
        whole.update(label for label, times in window.terms if not times)
    return frozenset(whole)


def interiors_of(network: Network, whole: frozenset[int]) -> dict[int, range]:
    """`Sliceable.interiors`, for the labels that are not `whole`."""
    sizes, interiors = network.sizes, dict[int, range]()
    for window in network.windows:
        for label in set(window.labels) - whole if _is_padded(window, sizes) else ():
            box = _completed({}, window.labels, sizes)
            inside = _axis(window, sizes).inside(box, label, always=True)
            known = interiors.get(label, inside)
            interiors[label] = range(max(inside.start, known.start), min(inside.stop, known.stop))
    return interiors


def _is_padded(window: Window, sizes: Sequence[int]) -> bool:
    return _axis(window, sizes).leaves(_completed({}, window.labels, sizes))


def _axis(window: Window, sizes: Sequence[int]) -> Axis:
    return Axis(sizes[window.axis], 0, window.terms, window.offset)


def _completed(box: Box, labels: Iterable[int], sizes: Sequence[int]) -> Box:
    """The spans of these labels, which are whole where the box has none."""
    return {label: box[label] if label in box else range(sizes[label]) for label in labels}
