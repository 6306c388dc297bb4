"""Networks for the searches' tests, and their costs worked out with plain sets."""

import itertools
import math
import random

from opt_einsum import get_symbol

from einfold.planner.bind import bind
from einfold.planner.dtypes import read_dtype
from einfold.planner.order.entries import cheapest_tree
from einfold.planner.order.log_graph import log_graph_of
from einfold.planner.order.paths import path_from_tree
from einfold.planner.parse import parse


def spell(terms, output=(), size=lambda label: 2):
    """An equation and its shapes, from lists of any labels."""
    symbols = {}
    *inputs, kept = (
        "".join(symbols.setdefault(label, get_symbol(len(symbols))) for label in term)
        for term in (*terms, output)
    )
    return f"{','.join(inputs)}->{kept}", [tuple(map(size, term)) for term in terms]


def lattice(rows, columns, size=2):
    """Its operands are shuffled."""
    terms = [
        [("across", y, n) for n in (x - 1, x) if 0 <= n < columns - 1]
        + [("down", n, x) for n in (y - 1, y) if 0 <= n < rows - 1]
        for y, x in itertools.product(range(rows), range(columns))
    ]
    random.Random(0).shuffle(terms)
    return spell(terms, size=lambda label: size)


def tangle(count, seed, most=5):
    """Mixed sizes, labels of one tensor or of many, scalars, outputs and separate parts."""
    rng = random.Random(seed)
    labels = range(rng.randint(count, 2 * count))
    sizes = [rng.randint(2, most) for _ in labels]
    terms = [rng.sample(labels, rng.choice([0, 1, 2, 3, 3, 3])) for _ in range(count)]
    used = sorted({label for term in terms for label in term})
    return spell(terms, rng.sample(used, min(len(used), seed % 3)), sizes.__getitem__)


def network_of(equation, shapes):
    return bind(parse(equation), shapes, [read_dtype("float64")] * len(shapes))


def exact_order(graph):
    return cheapest_tree(log_graph_of(graph)).tree


def recount(equation, shapes, path, sliced=()):
    """The multiply-adds over all slices, and the largest intermediate of one."""
    inputs, output = equation.split("->")
    terms = inputs.split(",")
    sizes = {label: n for term, shape in zip(terms, shapes) for label, n in zip(term, shape)}
    slices = math.prod(map(sizes.get, sliced))
    needed = {label for label in sizes if equation.count(label) > 1}

    def size(labels):
        return math.prod(map(sizes.get, labels.difference(sliced)))

    tensors = [(needed.intersection(term), bool({*term} & {*sliced})) for term in terms]
    total, made = 0, [size(kept) for (kept, _), term in zip(tensors, terms) if kept != {*term}]
    for pair in path:
        (left, left_varies), (right, right_varies) = map(tensors.pop, sorted(pair, reverse=True))
        varies = left_varies or right_varies
        total += size(left | right) * (slices if varies else 1)
        tensors.append(((left | right) & set(output).union(*(t for t, _ in tensors)), varies))
        made.append(size(tensors[-1][0]))
    return total, max(made[:-1], default=0)


def recount_order(equation, shapes, order):
    names = network_of(equation, shapes).names
    return recount(equation, shapes, path_from_tree(order.tree), [names[n] for n in order.sliced])


def every_path(count):
    return itertools.product(*(itertools.combinations(range(n), 2) for n in range(count, 1, -1)))
