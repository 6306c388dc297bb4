"""The cheapest tree over a few tensors, by dynamic programming over their subsets."""

from collections.abc import Sequence

from einfold.planner.order.graph import Graph, Tree

# A step on constants runs once. It keeps a little of its cost, so that it cannot be any size.
CONSTANT_DISCOUNT = 1024


def splits(count: int) -> int:
    """How many splits `cheapest_tree` weighs for this many tensors, at most."""
    return int(3**count) // 2


def cheapest_tree(
    graph: Graph, terms: Sequence[int], output: int, constants: int, bound: int
) -> Tree | None:
    """The best tree from `terms` to `output`, or None if none costs less than `bound`.

    Bit i of `constants` says that term i is a constant. Outer products are considered too.
    """
    everything = (1 << len(terms)) - 1
    union = [0]
    for term in terms:
        union += [labels | term for labels in union]
    labels = [inner & (output | union[everything ^ subset]) for subset, inner in enumerate(union)]

    step_cost = graph.cost
    cost = [0] * (everything + 1)
    best_part = [0] * (everything + 1)
    for subset in range(3, everything + 1):
        rest = subset & (subset - 1)  # Without its lowest member, so each split is met once.
        if not rest:
            continue
        discount = 1 if subset & ~constants else CONSTANT_DISCOUNT
        least, part = bound, rest
        while part:
            below = cost[part] + cost[subset ^ part]
            if below < least:
                step = step_cost(labels[part], labels[subset ^ part], labels[subset])
                if below + step // discount < least:
                    least, best_part[subset] = below + step // discount, part
            part = (part - 1) & rest
        cost[subset] = least
    if not best_part[everything]:
        return None

    pairs: list[tuple[int, int]] = []

    def contract(subset: int) -> int:
        part = best_part[subset]
        if not part:
            return subset.bit_length() - 1
        pairs.append((contract(subset ^ part), contract(part)))
        return len(terms) + len(pairs) - 1

    contract(everything)
    return tuple(pairs)
