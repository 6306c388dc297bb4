"""Improve a tree by solving small windows of it exactly, the costliest first."""

from einfold.planner.order.exact import CONSTANT_DISCOUNT, cheapest_tree, splits
from einfold.planner.order.graph import Graph, Tree, labels_along, mask_of
from einfold.planner.order.paths import depth_first


def refine(graph: Graph, tree: Tree, width: int, effort: int) -> Tree:
    """Solve windows of `width` tensors until none improves or `effort` splits are weighed."""
    count = len(graph.terms)
    labels = labels_along(tree, graph.terms, graph.output)
    children = dict(enumerate(tree, count))
    constant = [tensor in graph.constants for tensor in range(count)]
    for left, right in tree:
        constant.append(constant[left] and constant[right])
    root = len(labels) - 1

    def cost(node: int) -> int:
        left, right = children[node]
        full = graph.cost(labels[left], labels[right], labels[node])
        return full // CONSTANT_DISCOUNT if constant[node] else full

    def window(top: int) -> tuple[list[int], list[int]]:
        """Steps below `top`, grown towards the costly ones, and the tensors that feed them."""
        steps, leaves = [top], list(children[top])
        while len(leaves) < width and (inner := [leaf for leaf in leaves if leaf in children]):
            steps.append(max(inner, key=cost))
            leaves.remove(steps[-1])
            leaves += children[steps[-1]]
        return steps, leaves

    def replace(steps: list[int], leaves: list[int], better: Tree) -> None:
        nodes = leaves + steps[::-1]  # The old steps' numbers are used again, the top one last.
        for local, (left, right) in enumerate(better, len(leaves)):
            children[nodes[local]] = (nodes[left], nodes[right])
            constant[nodes[local]] = constant[nodes[left]] and constant[nodes[right]]
        terms = [labels[leaf] for leaf in leaves]
        for node, new in zip(nodes, labels_along(better, terms, labels[steps[0]])):
            labels[node] = new

    solved: set[frozenset[int]] = set()
    improved = True
    while improved and effort > 0:
        improved = False
        for top in sorted(children, key=cost, reverse=True):
            steps, leaves = window(top)
            terms = [labels[leaf] for leaf in leaves]
            if len(leaves) < 3 or (seen := frozenset(terms)) in solved:
                continue
            solved.add(seen)
            constants = mask_of(at for at, leaf in enumerate(leaves) if constant[leaf])
            better = cheapest_tree(graph, terms, labels[top], constants, sum(map(cost, steps)))
            if better is not None:
                replace(steps, leaves, better)
                improved = True
            effort -= splits(len(leaves))
            if effort <= 0:
                break
    return depth_first(children, root, count)
