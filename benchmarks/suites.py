"""The cases: some read from files, some generated from a seed."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import opt_einsum

SUITES = {
    "cpu": ("tccg", "pairs", "apps", "reported", "networks"),
    "gpu": ("tccg-large", "pairs", "apps", "networks", "heavy"),
}
_PAIR_COUNT = 64
_MOST_PAIR_ELEMENTS = 4e7


class Case(NamedTuple):
    id: str
    equation: str
    shapes: list[list[int]]
    dtype: str = "float64"
    memory_order: list[list[int] | None] | None = None
    path: list[list[int]] | None = None
    """If given, every contender follows it."""

    @property
    def sizes(self) -> dict[str, int]:
        terms = self.equation.partition("->")[0].split(",")
        return {
            label: n for term, shape in zip(terms, self.shapes) for label, n in zip(term, shape)
        }


def load(suite: str) -> list[Case]:
    """A suite by name, or the cases in a file."""
    if suite in _GENERATED:
        return list(_GENERATED[suite]())
    path = Path(
        suite if suite.endswith(".jsonl") else Path(__file__).parent / "cases" / f"{suite}.jsonl"
    )
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [Case(**{key: row[key] for key in Case._fields if key in row}) for row in rows]


def case_of(name: str, terms: Sequence[Sequence[Any]], output: Sequence[Any], size: Any) -> Case:
    symbols: dict[Any, str] = {}
    texts = [
        "".join(symbols.setdefault(label, opt_einsum.get_symbol(len(symbols))) for label in term)
        for term in (*terms, output)
    ]
    shapes = [[size(label) for label in term] for term in terms]
    return Case(name, f"{','.join(texts[:-1])}->{texts[-1]}", shapes)


def _pairs() -> Iterator[Case]:
    """Two operands with labels in random roles and places, from 10 to 1e9 multiply-adds."""
    rng = random.Random(0)
    for number in range(_PAIR_COUNT):
        terms_wanted = 10 ** (1 + 8 * number / (_PAIR_COUNT - 1))
        while True:
            weights = [rng.random() for _ in range(rng.randint(2, 3 + number // 5))]
            sizes = [max(2, round(terms_wanted ** (weight / sum(weights)))) for weight in weights]
            roles = rng.choices(["012", "02", "12", "01"], [1, 3, 3, 3], k=len(sizes))
            tensors = [[n for n, role in enumerate(roles) if tensor in role] for tensor in "012"]
            if all(
                math.prod(sizes[n] for n in labels) <= _MOST_PAIR_ELEMENTS for labels in tensors
            ):
                break
        for labels in tensors:
            rng.shuffle(labels)
        yield case_of(f"pair-{number}", tensors[:2], tensors[2], sizes.__getitem__)


def _networks() -> Iterator[Case]:
    for make in (_matrix_chain, _state_overlap, _batched_tree, _lattice, _circuit):
        case = make(random.Random(1))
        path, _ = opt_einsum.contract_path(
            case.equation, *case.shapes, shapes=True, optimize="greedy"
        )
        yield case._replace(path=[list(pair) for pair in path])


def _matrix_chain(rng: random.Random) -> Case:
    sizes = [rng.randint(16, 400) for _ in range(61)]
    return case_of("matrix-chain", [(n, n + 1) for n in range(60)], (0, 60), sizes.__getitem__)


def _state_overlap(rng: random.Random) -> Case:
    """The inner product of two matrix product states."""
    sites = 80
    physical = [rng.randint(2, 40) for _ in range(sites)]
    terms = [
        [(side, n - 1)] * (n > 0) + [("site", n)] + [(side, n)] * (n < sites - 1)
        for side in ("bra", "ket")
        for n in range(sites)
    ]
    return case_of("state-overlap", terms, (), lambda n: physical[n[1]] if n[0] == "site" else 24)


def _batched_tree(rng: random.Random) -> Case:
    """The likelihoods of a batch of sequences under a binary tree of hidden states."""
    leaves = 16
    terms: list[Sequence[Any]] = [(node, 2 * node, 2 * node + 1) for node in range(1, leaves)]
    for leaf in range(leaves, 2 * leaves):
        terms += [(leaf, ("symbol", leaf)), ("batch", ("symbol", leaf))]
    return case_of(
        "batched-tree", [(1,), *terms], ("batch",), lambda n: 3000 if n == "batch" else 10
    )


def _lattice(rng: random.Random) -> Case:
    """The partition function of a square lattice."""
    side = 8
    terms = [
        [("across", y, n) for n in (x - 1, x) if 0 <= n < side - 1]
        + [("down", n, x) for n in (y - 1, y) if 0 <= n < side - 1]
        for y in range(side)
        for x in range(side)
    ]
    return case_of("lattice", terms, (), lambda label: 5)


def _circuit(rng: random.Random) -> Case:
    """The state that layers of two-qubit gates between random partners make."""
    qubits, layers = 20, 6
    terms: list[Sequence[Any]] = [[(qubit, 0)] for qubit in range(qubits)]
    for layer in range(layers):
        order = rng.sample(range(qubits), qubits)
        for pair in zip(order[::2], order[1::2]):
            terms.append([(qubit, time) for time in (layer + 1, layer) for qubit in pair])
    case = case_of("circuit", terms, [(qubit, layers) for qubit in range(qubits)], lambda label: 2)
    return case._replace(dtype="complex64")


_GENERATED = {"pairs": _pairs, "networks": _networks}
