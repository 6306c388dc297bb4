"""Improve a tree piece by piece. A piece is a few connected steps, and a small graph itself."""

from heapq import heappop, heappush
from typing import NamedTuple

from einfold.planner.order.exact import cheapest_tree, exact_effort
from einfold.planner.order.graph import Graph, LabelSet, Tree
from einfold.planner.order.paths import depth_first


class Piece(NamedTuple):
    """Connected steps of a draft, each before its inputs, and the tensors that feed them."""

    steps: list[int]
    leaves: list[int]


class Draft:
    """A tree whose pieces can be replaced."""

    def __init__(self, graph: Graph, tree: Tree) -> None:
        self._graph = graph
        self.children = dict(enumerate(tree, len(graph.terms)))
        self.labels = graph.labels_along(tree)
        self.costs = graph.step_costs(tree, self.labels)
        self._constant = graph.constant_along(tree)
        self.root = len(self.labels) - 1

    def tree(self) -> Tree:
        """The steps as they stand."""
        return depth_first(self.children, self.root, len(self._graph.terms))

    def piece(self, top: int, width: int) -> Piece:
        """The steps from `top` down towards the costly ones, until they have `width` inputs."""
        steps: list[int] = []
        leaves, waiting = [], [(0, top)]
        while waiting and len(steps) < width - 1:
            steps.append(heappop(waiting)[1])
            for child in self.children[steps[-1]]:
                if child in self.children:
                    heappush(waiting, (-self.costs[child], child))
                else:
                    leaves.append(child)
        return Piece(steps, leaves + [node for _, node in waiting])

    def cost(self, piece: Piece) -> int:
        """The cost of a piece's steps."""
        return sum([self.costs[step] for step in piece.steps])

    def graph(self, piece: Piece) -> Graph:
        """What a piece contracts."""
        return self._graph._replace(
            terms=[self.labels[leaf] for leaf in piece.leaves],
            output=self.labels[piece.steps[0]],
            constants=frozenset(at for at, leaf in enumerate(piece.leaves) if self._constant[leaf]),
        )

    def subtree(self, piece: Piece) -> Tree:
        """A piece's steps, as a tree over its graph."""
        steps = piece.steps[::-1]
        numbers = {node: number for number, node in enumerate(piece.leaves + steps)}
        pairs = (self.children[step] for step in steps)
        return tuple((numbers[left], numbers[right]) for left, right in pairs)

    def replace(self, piece: Piece, tree: Tree) -> None:
        """Put a tree over the piece's graph in its place."""
        graph, count = self.graph(piece), len(piece.leaves)
        labels = graph.labels_along(tree)
        costs = graph.step_costs(tree, labels)
        nodes = piece.leaves + piece.steps[::-1]  # The numbers are used again, the top one last.
        for local, (left, right) in enumerate(tree, count):
            node = nodes[local]
            self.children[node] = (nodes[left], nodes[right])
            self.labels[node], self.costs[node] = labels[local], costs[local]
            self._constant[node] = self._constant[nodes[left]] and self._constant[nodes[right]]


def refine(graph: Graph, tree: Tree, width: int, effort: int) -> Tree:
    """Solve pieces of `width` tensors exactly, the costliest first, until none improves or
    `effort` splits are weighed."""
    draft = Draft(graph, tree)
    solved: set[frozenset[LabelSet]] = set()
    improved = True
    while improved and effort > 0:
        improved = False
        for top in sorted(draft.children, key=draft.costs.__getitem__, reverse=True):
            piece = draft.piece(top, width)
            terms = frozenset([draft.labels[leaf] for leaf in piece.leaves])
            if len(piece.leaves) < 3 or terms in solved:
                continue
            solved.add(terms)
            if better := cheapest_tree(draft.graph(piece), draft.cost(piece)):
                draft.replace(piece, better)
                improved = True
            effort -= exact_effort(len(piece.leaves)) + sum(map(len, terms))
            if effort <= 0:
                break
    return draft.tree()
