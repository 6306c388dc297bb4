"""The cheapest tree over a few tensors, by dynamic programming over their subsets."""

from einfold.planner.order.graph import CONSTANT_DISCOUNT, Graph, Tree

# Measured. Effort is counted in units of the time that it takes to weigh one split of a subset.
SECONDS_PER_SPLIT = 70e-9
_EFFORT_PER_SUBSET = 16
_EFFORT_PER_TENSOR = 60


def exact_effort(count: int) -> int:
    """How long `cheapest_tree` takes for this many tensors, counted in splits weighed."""
    return int(3**count // 2 + _EFFORT_PER_SUBSET * 2**count + _EFFORT_PER_TENSOR * count)


def cheapest_tree(graph: Graph, bound: int | None = None) -> Tree:
    """The best tree, or an empty one if none costs less than `bound`. Outer products count too."""
    count = len(graph.terms)
    everything = (1 << count) - 1
    summed, within, varying = _label_products(graph)
    variables = everything - sum(1 << term for term in graph.constants)
    slices, traffic, surcharge = graph.size(graph.sliced), graph.traffic, graph.surcharge
    if bound is None:  # As if every step had every label.
        bound = 1 + count * (within[-1] * slices * (1 + 3 * traffic) + surcharge(within[-1]))

    read = [0] * (everything + 1)
    cost = [0] * (everything + 1)  # Of making each subset's tensor.
    used = cost.copy()  # Of making it and reading it.
    best_part = read.copy()
    for subset in range(1, everything + 1):
        # A step's labels are those that its subset touches, less what its inputs have summed.
        touched = within[everything] // within[everything ^ subset]
        elements = touched // summed[subset]
        repeats = slices if subset & varying else 1
        read[subset] = used[subset] = traffic * elements * repeats
        rest = subset & (subset - 1)  # Without its lowest member, so each split is met once.
        if not rest:
            continue
        touched *= repeats
        write = read[subset] + surcharge(elements)
        part = rest
        if subset & variables:
            least = bound - write
            while part:
                below = used[part] + used[subset ^ part]
                if below < least:
                    below += touched // (summed[part] * summed[subset ^ part])
                    if below < least:
                        least, best_part[subset] = below, part
                part = (part - 1) & rest
            least += write
        else:
            least = bound
            while part:
                other = subset ^ part
                step = touched // (summed[part] * summed[other]) + read[part] + read[other] + write
                below = cost[part] + cost[other] + step // CONSTANT_DISCOUNT
                if below < least:
                    least, best_part[subset] = below, part
                part = (part - 1) & rest
        cost[subset] = least
        used[subset] += least

    pairs: list[tuple[int, int]] = []

    def contract(subset: int) -> int:
        part = best_part[subset]
        if not part:
            return subset.bit_length() - 1
        pairs.append((contract(subset ^ part), contract(part)))
        return count + len(pairs) - 1

    contract(everything)
    return tuple(pairs)


def _label_products(graph: Graph) -> tuple[list[int], list[int], int]:
    """For each subset, the product of the sizes of the labels that it sums, and of those that
    no other term has. Last, the terms that have a sliced label."""
    holders: dict[int, int] = {}
    for term, labels in enumerate(graph.terms):
        for label in labels:
            holders[label] = holders.get(label, 0) | 1 << term
    varying = 0
    for label in graph.sliced:
        varying |= holders.pop(label, 0)
    # Labels with the same holders act as one.
    inner: dict[int, int] = {}
    outer: dict[int, int] = {}
    for label, held in holders.items():
        groups = outer if label in graph.output else inner
        groups[held] = groups.get(held, 1) * graph.sizes[label]

    def spread(products: list[int], groups: dict[int, int]) -> list[int]:
        end = len(products)
        for held, size in groups.items():
            superset = held
            while superset < end:
                products[superset] *= size
                superset = (superset + 1) | held
        return products

    summed = spread([1] * (1 << len(graph.terms)), inner)
    return summed, spread(summed.copy(), outer), varying
