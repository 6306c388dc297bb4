"""Networks for the order search, generated from a seed. Most are far too costly to contract."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from benchmarks.suites import Case, case_of

Edges = list[tuple[Any, Any]]


def generate() -> Iterator[Case]:
    rng = random.Random(0)
    yield _on_vertices("regular-3", _regular(rng, 220, 3))
    yield _on_vertices("regular-5-mixed", _regular(rng, 60, 5), lambda _: rng.randint(2, 6))
    yield _on_vertices("square-24", _grid((24, 24)))
    yield _on_vertices("cubic-6x6x8", _grid((6, 6, 8)))
    yield _on_vertices("two-parts", _grid((14, 14)) + _regular(rng, 100, 3), lambda _: 3)
    yield _on_edges("independent-sets", _kings(rng, 30))
    yield _on_edges("boltzmann", list(itertools.product(range(24), range(24, 54))))
    yield _formula(rng, variables=120, clauses=240)
    yield _circuit("circuit-53x20", cycles=20)


def _on_vertices(name: str, edges: Edges, size: Callable[[Any], int] = lambda _: 2) -> Case:
    """A tensor on each vertex, and a label on each edge."""
    terms: dict[Any, list[int]] = {}
    for label, ends in enumerate(edges):
        for vertex in ends:
            terms.setdefault(vertex, []).append(label)
    return _closed(name, terms.values(), [size(edge) for edge in edges].__getitem__)


def _on_edges(name: str, edges: Edges) -> Case:
    """A graphical model: a label and a vector on each vertex, and a matrix on each edge."""
    return _closed(name, [*((vertex,) for vertex in sorted({*itertools.chain(*edges)})), *edges])


def _closed(
    name: str, terms: Iterable[Sequence[Any]], size: Callable[[Any], int] = lambda _: 2
) -> Case:
    """The operands are shuffled, so that their order gives nothing away."""
    shuffled = list(terms)
    random.Random(0).shuffle(shuffled)
    return case_of(name, shuffled, (), size)


def _regular(rng: random.Random, count: int, degree: int) -> Edges:
    """The union of random matchings."""
    orders = (rng.sample(range(count), count) for _ in range(degree))
    return [pair for order in orders for pair in zip(order[::2], order[1::2])]


def _grid(sides: Sequence[int]) -> Edges:
    return [
        (site, (*site[:axis], at + 1, *site[axis + 1 :]))
        for site in itertools.product(*map(range, sides))
        for axis, at in enumerate(site)
        if at + 1 < sides[axis]
    ]


def _kings(rng: random.Random, side: int) -> Edges:
    """Squares a king's move apart, on a board that lacks a fifth of them."""
    sites = [site for site in itertools.product(range(side), repeat=2) if rng.random() < 0.8]
    moves = (0, 1), (1, -1), (1, 0), (1, 1)
    return [((y, x), to) for y, x in sites for dy, dx in moves if (to := (y + dy, x + dx)) in sites]


def _formula(rng: random.Random, variables: int, clauses: int) -> Case:
    """Counts the solutions of a random 3-SAT formula."""
    return _closed("3-sat", [rng.sample(range(variables), 3) for _ in range(clauses)])


def _circuit(name: str, cycles: int) -> Case:
    """An amplitude of 53 qubits on a diagonal grid, coupled in the pattern ABCDCDAB."""
    qubits = [(y, x) for y in range(9) for x in range(12) if (y + x) % 2 == 0][1:]
    last = dict.fromkeys(qubits, -1)
    terms: list[Sequence[Any]] = [[(qubit, -1)] for qubit in qubits]
    for cycle, layer in zip(range(cycles), itertools.cycle("ABCDCDAB")):
        for y, x in qubits:
            pair = (y, x), (y + 1, x + (1 if layer in "AB" else -1))
            if pair[1] in last and y % 2 == (layer in "BD"):
                terms.append([(qubit, time) for qubit in pair for time in (last[qubit], cycle)])
                last.update(dict.fromkeys(pair, cycle))
    return _closed(name, terms + [[wire] for wire in last.items()])
