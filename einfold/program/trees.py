"""Cutting an einsum at steps of its tree: those that a derivative needs, or that others share."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from einfold.options import ByLabel
from einfold.planner.dtypes import working_dtype
from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT, Tree
from einfold.planner.order.paths import depth_first, path_from_tree
from einfold.planner.passes.windows.support import Support, between, project
from einfold.planner.windows import Condition
from einfold.program.primitives.contracting import Contracting
from einfold.program.promotion import astype
from einfold.program.subscripts import Axis, Subscripts, Term, WindowIndex, labels_of
from einfold.program.tracer import Tracer

_OPTIONS_OF_A_PIECE = ("backend", "precision")  # Its order is settled.


class Dissection(NamedTuple):
    """An einsum's tree, with every tensor in a form that depends only on what it is made of."""

    einsum: Contracting
    tree: Tree
    terms: list[Term]
    """Each tensor's axes. A window in a step's result is still stored whole, and not yet read."""
    keys: list[int]
    """A number for each tensor, which equal tensors share."""
    costs: dict[int, int]
    """Each step's time in multiply-adds, by its key."""

    @property
    def remaining(self) -> list[int]:
        """The tensors that no step reads. There are several if the tree is only begun."""
        return sorted(set(range(len(self.terms))).difference(*self.tree))

    @property
    def gapped(self) -> set[int]:
        """The intermediates in which padding may leave an element with no term. A cut there would
        make that a plain zero, which a later infinity turns into NaN."""
        sizes, count = self.einsum.subscripts.sizes, len(self.tree) + 1
        if 0 in sizes:
            return set()
        supports: list[Support] = [()] * count
        for pair, kept in zip(self.tree[:-1], self.terms[count:]):
            conditions = [each for node in pair for each in supports[node]]
            for axis in (axis for node in pair for axis in self.terms[node] if axis not in kept):
                if isinstance(axis, WindowIndex) and not axis.clamps:
                    position = Condition(axis.terms, axis.offset)
                    conditions += between(position, axis.length - 1, sizes)
            summed = tuple(set(range(len(sizes))).difference(labels_of(kept)))
            supports.append(project(tuple(conditions), summed, sizes))
        return {node for node, support in enumerate(supports) if support}

    def cut(self, cuts: Collection[int], *operands: Tracer) -> Tracer:
        """The result, from one einsum for each step in `cuts` and one for whatever is left."""
        dtype, root = operands[0].dtype, len(self.terms) - 1
        made = {at: astype(x, working_dtype(dtype)) for at, x in enumerate(operands)}
        for node in range(len(operands), root + 1):
            if node in cuts:
                made[node] = self._piece(node, self.terms[node], made, True)
        output = self.einsum.subscripts.output
        if root in made:
            return astype(self.einsum.over([self.terms[root]], output, [made[root]]), dtype)
        return astype(self._piece(root, output, made, False), dtype)

    def _piece(self, root: int, output: Term, made: dict[int, Tracer], is_inner: bool) -> Tracer:
        leaves, children, pending = [], {}, [root]
        while pending:
            if (node := pending.pop()) in made:
                leaves.append(node)
            else:
                children[node] = self.tree[node - len(self.tree) - 1]
                pending += children[node][::-1]
        numbers = {node: number for number, node in enumerate([*leaves, *children])}
        pairs = {numbers[node]: (numbers[a], numbers[b]) for node, (a, b) in children.items()}
        path = path_from_tree(depth_first(pairs, numbers[root], len(leaves)))
        terms, sizes = [self.terms[leaf] for leaf in leaves], self.einsum.subscripts.sizes
        subscripts = Subscripts(tuple(terms), output, sizes)
        piece = self.einsum.renumbered(
            _left_unread(subscripts) if is_inner else subscripts,
            path=path if len(leaves) > 2 else None,
        )
        return piece(*(made[leaf] for leaf in leaves))


def dissect(
    einsum: Contracting, tree: Tree, operands: Sequence[int], known: dict[Hashable, int]
) -> Dissection:
    """`operands` are their keys, from 0 up. `known` collects the steps' keys, from -1 down."""
    options = ByLabel((k, v) for k, v in einsum.options.items() if k in _OPTIONS_OF_A_PIECE)
    given, output, sizes = einsum.subscripts
    terms, keys = list(given), list(operands)
    pairs: list[tuple[int, int]] = []
    costs = {}
    holders = Counter(label for term in (*terms, output) for label in labels_of(term))
    for pair in tree:
        left, right = sorted(pair, key=keys.__getitem__)
        both = terms[left], terms[right]
        holders.subtract(label for term in both for label in labels_of(term))
        unread = () if len(pairs) == len(given) - 2 else _unread(*both)
        read = labels_of(axis for term in both for axis in term if axis not in unread)
        awaited = labels_of(unread)
        kept = (*unread, *(n for n in read if sizes[n] != 1 and (holders[n] or n in awaited)))
        holders.update(labels_of(kept))
        step = _left_unread(Subscripts(both, kept, sizes)).renumbered()
        identity = step, keys[left], keys[right], einsum.semiring, options
        keys.append(known.setdefault(identity, -1 - len(known)))
        moved = sum(prod(step.shape_of(term)) for term in (*step.terms, step.output))
        costs[keys[-1]] = prod(step.sizes) + MULTIPLY_ADDS_PER_ELEMENT * moved
        terms.append(kept)
        pairs.append((left, right))
    return Dissection(replace(einsum, options=options), tuple(pairs), terms, keys, costs)


def _unread(left: Term, right: Term) -> Term:
    """The windows whose labels a step does not meet. Reading them would only enlarge its result."""
    found = []
    for term, other in ((left, right), (right, left)):
        for axis in term:
            if isinstance(axis, WindowIndex) and axis.terms:
                met = {*labels_of(n for n in other if n != axis), *term}
                found.append((axis, met.isdisjoint(labels_of([axis]))))
    return tuple(dict.fromkeys(axis for axis, _ in found if (axis, False) not in found))


def _left_unread(subscripts: Subscripts) -> Subscripts:
    """The subscripts with a plain label in the place of each window that the output has."""
    terms, output, sizes = subscripts
    windows = [axis for axis in output if isinstance(axis, WindowIndex)]
    labels: dict[Axis, Axis] = dict(zip(windows, range(len(sizes), len(sizes) + len(windows))))
    *plain, output = (tuple(labels.get(n, n) for n in term) for term in (*terms, output))
    return Subscripts(tuple(plain), output, sizes + subscripts.shape_of(windows))


def reads_padding(subscripts: Subscripts) -> bool:
    """Whether a window of an operand leaves its axis, and so leaves a term out."""
    return any(
        between(Condition(axis.terms, axis.offset), axis.length - 1, subscripts.sizes)
        for term in subscripts.terms
        for axis in term
        if isinstance(axis, WindowIndex) and not axis.clamps
    )


def has_gaps(einsum: Contracting, tree: Tree) -> bool:
    """Whether cutting the einsum at some step would let a term that is left out back in."""
    return bool(dissect(einsum, tree, range(len(tree) + 1), {}).gapped)


def along_tree(einsum: Contracting, tree: Tree, varies: Sequence[bool]) -> Callable[..., Tracer]:
    """The einsum as one pair for each step that varies. A subtree that does not stays whole."""
    count, varying = len(varies), list(varies)
    cuts: set[int] = set()
    for pair in tree:
        varying.append(varying[pair[0]] or varying[pair[1]])
        cuts.update(pair * varying[-1])
    return partial(dissect(einsum, tree, range(count), {}).cut, cuts)
