"""Steps that several einsums have in common, or could have if they were ordered for it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import combinations

from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.planner.order.graph import Tree
from einfold.program.einsums import tree_of
from einfold.program.subscripts import has_window
from einfold.program.trees import Dissection, dissect


def reordered(
    dissections: Mapping[int, Dissection],
    free: Mapping[int, DType],
    known: dict[Hashable, int],
) -> dict[int, Dissection]:
    """Other trees for those of the `free` einsums that cost less together if they begin alike."""
    settled = {key for n, each in dissections.items() if n not in free for key in each.costs}
    groups: defaultdict[int, dict[int, Dissection]] = defaultdict(dict)
    for number, begun in _beginnings({n: dissections[n] for n in free}, settled, known).items():
        if begun.tree:
            whole = _finished(begun, free[number], known)
            groups[next(iter(begun.costs))][number] = whole

    def cost(each: Iterable[Dissection]) -> int:
        distinct = {key: n for one in each for key, n in one.costs.items() if key not in settled}
        return sum(distinct.values())

    return {
        number: dissection
        for group in groups.values()
        if cost(group.values()) < cost(map(dissections.__getitem__, group))
        for number, dissection in group.items()
    }


def _beginnings(
    dissections: Mapping[int, Dissection], settled: Collection[int], known: dict[Hashable, int]
) -> dict[int, Dissection]:
    """In each round, each einsum takes the step that costs least for each of those who could use
    it, until there is none that another has taken or could take."""
    begun = {number: _along(each, (), known) for number, each in dissections.items()}
    going = list(begun)
    while going:
        choices = {number: _next_steps(begun[number], known) for number in going}
        users = Counter(key for each in begun.values() for key in each.costs)
        users.update(key for options in choices.values() for key in options)
        for number, options in choices.items():
            shared = [
                (Fraction(each.costs[key], users[key]), key)
                for key, each in options.items()
                if users[key] > 1 or key in settled
            ]
            if shared:
                begun[number] = options[min(shared)[1]]
            else:
                going.remove(number)
    return begun


def _next_steps(begun: Dissection, known: dict[Hashable, int]) -> dict[int, Dissection]:
    """The tree with each possible next step, by the key of that step."""
    longer = (
        _along(begun, (*begun.tree, pair), known) for pair in combinations(begun.remaining, 2)
    )
    return {each.keys[-1]: each for each in longer}


def _finished(begun: Dissection, dtype: DType, known: dict[Hashable, int]) -> Dissection:
    """The planner orders the tensors that are left."""
    if len(begun.remaining) == 1:
        return begun
    subscripts = begun.einsum.subscripts._replace(
        terms=tuple(begun.terms[n] for n in begun.remaining)
    )
    forms = [Form(subscripts.shape_of(term), dtype) for term in subscripts.terms]
    rest = tree_of(begun.einsum.rewritten(subscripts).call, forms)
    nodes = [*begun.remaining, *range(len(begun.terms), len(begun.terms) + len(rest))]
    return _along(begun, (*begun.tree, *((nodes[a], nodes[b]) for a, b in rest)), known)


def _along(dissection: Dissection, tree: Tree, known: dict[Hashable, int]) -> Dissection:
    count = len(dissection.einsum.subscripts.terms)
    return dissect(dissection.einsum, tree, dissection.keys[:count], known)


def shared_steps(dissections: Sequence[Dissection]) -> list[set[int]]:
    """For each einsum, the steps whose results have more than one use among them all."""
    uses: defaultdict[int, set[Hashable]] = defaultdict(set)
    for number, (einsum, tree, _, keys, _) in enumerate(dissections):
        for node, pair in enumerate(tree, len(tree) + 1):
            for side, child in enumerate(pair):
                uses[keys[child]].add((keys[node], side))
        if not has_window(einsum.subscripts.output):  # Or its last step accumulates as it goes.
            uses[keys[-1]].add(number)
    shared = []
    for each in dissections:
        stop = len(each.keys) - has_window(each.einsum.subscripts.output)
        steps = range(len(each.tree) + 1, stop)
        shared.append({node for node in steps if len(uses[each.keys[node]]) > 1} - each.gapped)
    return shared
