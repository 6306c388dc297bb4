"""Improve a tree piece by piece. A piece is a few connected steps, and a small graph itself."""

from math import inf

from einfold.planner.order.exact import ExactSearch, exact_seconds
from einfold.planner.order.log_graph import ROUNDING
from einfold.planner.order.mutable_tree import LABEL_MASK, MutableTree, Node

_SECONDS_PER_LABEL = 5e-9  # Measured in machine code.


class Piece:
    def __init__(self) -> None:
        self.steps: list[Node] = []
        """Each comes before its inputs."""
        self.leaves: list[Node] = []
        """The tensors that feed them."""

    def grow(self, top: Node, width: int) -> None:
        """Become the steps from `top` down towards the costly ones, with up to `width` leaves."""
        steps, leaves, costliest = self.steps, self.leaves, 0
        steps.clear()
        leaves.clear()
        leaves.append(top)
        while len(leaves) < width and leaves[costliest].is_step:
            steps.append(leaves[costliest])
            leaves[costliest] = steps[-1].left
            leaves.append(steps[-1].right)
            costliest = max(range(len(leaves)), key=lambda at: leaves[at].cost)


def refine_pieces(tree: MutableTree, width: int, seconds: float) -> None:
    """Solve pieces of `width` tensors exactly, the costliest first, until none improves or the
    nominal seconds are spent. To minimize size takes twice as long."""
    refiner = _Refiner(tree, min(width, len(tree.graph.terms)))
    if tree.graph.objective.minimizes_size:
        # First make every piece narrow. Then let them widen as far as the widest has stayed.
        refiner.run(0.0, seconds)
        refiner.run(tree.scored().widest, seconds)
    else:
        refiner.run(inf, seconds)


class _Refiner:
    def __init__(self, tree: MutableTree, width: int) -> None:
        self._tree, self._width = tree, width
        self._piece, self._search = Piece(), ExactSearch(tree.graph, width)
        self._seconds = [exact_seconds(count) for count in range(width + 1)]

    def run(self, allowed: float, seconds: float) -> None:
        """An intermediate may have up to `allowed` bits, or as few more as its piece needs."""
        piece, changes, changes_before = self._piece, 0, -1
        # For each step, how many pieces had changed when it last did, and when it was last the top.
        changed_at, solved_at = [0] * len(self._tree.nodes), [-1] * len(self._tree.nodes)
        while changes > changes_before:
            changes_before = changes
            for top in sorted(self._tree.steps(), key=lambda step: -step.cost):
                piece.grow(top, self._width)
                last_change = max(changed_at[step.number] for step in piece.steps)
                if len(piece.leaves) < 3 or last_change <= solved_at[top.number]:
                    continue
                solved_at[top.number] = changes
                labels = sum(len(leaf.entries) for leaf in piece.leaves)
                seconds -= self._seconds[len(piece.leaves)] + _SECONDS_PER_LABEL * labels
                if self._solve(allowed):
                    changes += 1
                    for step in piece.steps:
                        changed_at[step.number] = changes
                    if len(piece.leaves) == len(self._tree.graph.terms):
                        return
                if seconds <= 0:
                    return

    def _solve(self, allowed: float) -> bool:
        """Give the piece its best tree, and return whether that changed it."""
        tree, search, steps, leaves = (
            self._tree,
            self._search,
            self._piece.steps,
            self._piece.leaves,
        )
        top = steps[0]
        search.clear()
        for leaf in leaves:
            search.add_term(leaf.kind)
            for entry in leaf.entries:
                search.add_label(entry & LABEL_MASK)
        for entry in top.entries:
            search.keep(entry & LABEL_MASK)
        search.measure()

        # The search leaves out the top's fine, which is the same for every tree.
        moved = top.left.volume + top.right.volume + top.volume
        cost, widest = tree.step_cost(top.work, top.kind, tree.traffic * moved), 0.0
        for at in range(1, len(steps)):
            cost, widest = cost + steps[at].cost, max(widest, steps[at].size)
        if widest > allowed + ROUNDING:
            allowed = max(allowed, search.least_widest())
        pairs = search.solve(allowed, inf if widest > allowed + ROUNDING else tree.in_bits(cost))

        for (left, right), step in zip(pairs, reversed(steps)):  # The top one stays on top.
            tree.join(step, leaves[left], leaves[right])
            tree.price(step)
            leaves.append(step)
        for _ in pairs:
            leaves.pop()
        return len(pairs) > 0
