"""Seeded random equations with windows, and their answers by plain nested loops."""

import itertools
import math
from typing import NamedTuple

import numpy as np

OPERATIONS = {
    "sum-product": (np.add, np.multiply, 0, 1),
    "max-plus": (np.maximum, np.add, -np.inf, 0),
    "min-plus": (np.minimum, np.add, np.inf, 0),
    "max-times": (np.maximum, np.multiply, 0, 1),
    "log": (np.logaddexp, np.add, -np.inf, 0),
}


class Index(NamedTuple):
    """An axis: a plain label if `offset` is None, and otherwise a window."""

    times: dict
    offset: int | None
    length: int

    @property
    def text(self):
        if self.offset is None:
            return next(iter(self.times))
        return f"[{''.join(f'{n:+}*{label}' for label, n in self.times.items())}{self.offset:+}]"


class Case(NamedTuple):
    terms: list
    output: list
    sizes: dict
    clamped: set

    @property
    def equation(self):
        *terms, output = ("".join(axis.text for axis in t) for t in (*self.terms, self.output))
        return f"{','.join(terms)}->{output}"

    @property
    def shapes(self):
        return [tuple(axis.length for axis in term) for term in self.terms]

    @property
    def options(self):
        written = {axis.text: axis.length for axis in self.output if axis.offset is not None}
        return {"sizes": self.sizes | written, "boundary": dict.fromkeys(self.clamped, "clamp")}


def random_case(rng, lengths=(1, 2, 3, 4, 6), most_terms=1500):
    sizes = {}
    for label in "xyijkc"[: rng.integers(1, 7)]:
        length = int(rng.choice(lengths))
        if math.prod(sizes.values()) * length <= most_terms or not sizes:
            sizes[label] = length

    def axis():
        labels = list(rng.permutation(list(sizes)))
        if rng.random() < 0.6:
            return Index({labels[0]: 1}, None, sizes[labels[0]])
        chosen = labels[: rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 2, 3])]
        times = {
            label: int(rng.choice([1, 1, 1, 1, 1, 2, 2, 3, -1, -2, 0, 40])) for label in chosen
        }
        steps = [n * (sizes[label] - 1) for label, n in times.items()]
        low, span = sum(step for step in steps if step < 0), sum(map(abs, steps)) + 1
        before, after = (int(rng.choice([0, 0, 1, 2, -1])) for _ in range(2))
        return Index(times, -low - before, min(max(span - before - after, 1), 4 * max(lengths)))

    def axes():
        unique = {str(sorted(a.times.items())): a for a in (axis() for _ in range(rng.integers(4)))}
        return list(unique.values())

    terms, output = [axes() for _ in range(rng.integers(1, 5))], axes()
    every = [axis for term in (*terms, output) for axis in term]
    sizes = {label: size for label, size in sizes.items() if any(label in a.times for a in every)}
    windowed = {label for axis in every if axis.offset is not None for label in axis.times}
    return Case(terms, output, sizes, {label for label in sorted(windowed) if rng.random() < 0.25})


def spoiled_case(rng, value, dtype="f8", most_terms=200):
    """A case of several steps in which whole elements have no term, its operands and a random path.
    The operands are positive but for `value`, so no order of the steps can change the answer."""

    def moved(axis):
        if axis.offset is None:
            return axis
        shift, growth = map(int, rng.integers(-2, 3, 2))
        return axis._replace(offset=axis.offset + shift, length=max(axis.length + growth, 1))

    while len((case := random_case(rng, (2, 3, 4, 5), most_terms)).terms) < 3:
        pass
    *terms, output = (list(map(moved, term)) for term in (*case.terms, case.output))
    case = case._replace(terms=terms, output=output)
    operands = [np.array(rng.integers(1, 4, shape), dtype) for shape in case.shapes]
    spoiled = operands[rng.integers(len(operands))]
    spoiled[rng.random(spoiled.shape) < 0.7] = value
    path = [tuple(rng.choice(n, 2, replace=False).tolist()) for n in range(len(operands), 1, -1)]
    return case, operands, path


def by_loops(case, operands, semiring="sum-product"):
    add, multiply, zero, one = OPERATIONS[semiring]
    result = np.full([axis.length for axis in case.output], zero, np.result_type(*operands))

    def place(axes, at):
        index = []
        for axis in axes:
            position = (axis.offset or 0) + sum(n * at[label] for label, n in axis.times.items())
            if case.clamped & set(axis.times):
                position = min(max(position, 0), axis.length - 1)
            if not 0 <= position < axis.length:
                return None
            index.append(position)
        return tuple(index)

    for positions in itertools.product(*map(range, case.sizes.values())):
        at = dict(zip(case.sizes, positions))
        *reads, write = (place(axes, at) for axes in (*case.terms, case.output))
        if write is not None and None not in reads:
            term = result.dtype.type(one)
            with np.errstate(all="ignore"):
                for operand, read in zip(operands, reads):
                    term = multiply(term, operand[read])
                result[write] = add(result[write], term)
    return result
