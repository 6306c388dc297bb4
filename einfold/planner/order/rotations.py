"""Simulated annealing for contractions too short to pay for importing numba.

It makes the moves of `kernels.py` a few times more slowly, and chooses no slices.
"""

from math import inf, log

from einfold.planner.order.log_graph import holder_counts, power
from einfold.planner.order.mutable_tree import MutableTree, Node
from einfold.planner.order.random_stream import RandomStream

# Measured in machine code.
_SECONDS_PER_MOVE = 55e-9
_SECONDS_PER_LABEL = 2e-9
# `arena.Cooling` explains these.
_FIRST_BETA, _LAST_BETA = 3, 15
_BLIND_SHARE = 0.55
_STEEPNESS = 2  # Doubling a tensor that is too wide weighs like doubling its cost this often.


def sweep_seconds(tree: MutableTree) -> float:
    """How long a move at every step takes, in nominal seconds."""
    labels = sum(len(node.entries) for node in tree.nodes)
    return _SECONDS_PER_MOVE * len(tree.graph.terms) + _SECONDS_PER_LABEL * labels


def anneal_tree(tree: MutableTree, sweeps: int, random: RandomStream) -> None:
    """Sweep over the steps ever more coldly. The tree can end up worse than it was."""
    first_beta, spare = _FIRST_BETA / _grain(tree), Node(0)
    # To minimize size, tensors are pressed to half the size of the widest so far.
    bound = tree.scored().widest - 1 if tree.graph.objective.minimizes_size else inf
    tree.set_traffic(0.0)
    for sweep in range(sweeps):
        if sweep == int(_BLIND_SHARE * sweeps):
            tree.set_traffic(tree.graph.objective.traffic)
        beta = first_beta * (_LAST_BETA / first_beta) ** (sweep / sweeps)
        spare = _sweep(tree, spare, log(2) / beta, bound, random)
    tree.set_traffic(tree.graph.objective.traffic)


def _grain(tree: MutableTree) -> float:
    """The labels' mean size in bits, which is about what a small change does to a cost."""
    total, labels = 0.0, 0
    for bits, holders in zip(tree.graph.bits, holder_counts(tree.graph)):
        if holders:
            total, labels = total + bits, labels + 1
    return max(total / max(labels, 1), 1.0)


def _sweep(tree: MutableTree, spare: Node, heat: float, bound: float, random: RandomStream) -> Node:
    """At each step, try turning `(a b) c` into `(a c) b`. Only the inner tensor changes, so the
    spare node becomes `a c`. Returns the node that is spare afterwards."""
    nodes = tree.nodes
    for number in range(len(tree.graph.terms), len(nodes)):
        top, draw = nodes[number], random.integer()
        inner, c = top.left, top.right
        if not inner.is_step or (draw & 1 and c.is_step):
            inner, c = c, inner
        if not inner.is_step:
            continue
        a, b = inner.left, inner.right
        if draw & 2:
            a, b = b, a
        tree.join(spare, a, c)
        tree.price(spare)
        # The top step has every label of a, b and c that the inner step does not sum.
        work = top.work + (inner.work - inner.size) - (spare.work - spare.size)
        moving = tree.traffic * (spare.volume + b.volume + top.volume)
        cost = tree.step_cost(work, top.kind, moving + tree.fine(top))
        new, old = spare.cost + cost, inner.cost + top.cost
        if max(spare.size, inner.size) > bound:
            new *= power(_STEEPNESS * (max(spare.size, bound) - max(inner.size, bound)))
        if new <= old or new * random.uniform() ** heat < old:
            top.left, top.right, top.work, top.cost = spare, b, work, cost
            spare.number, nodes[inner.number] = inner.number, spare
            spare = inner
    return spare
