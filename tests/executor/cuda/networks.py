"""Networks that the tests of the GPU share."""

from string import ascii_letters

import numpy as np


def chain(rng, length, side=48, dtype="f8"):
    """A product of signed permutations, exact in any order, and long enough to become a graph."""
    terms = [chr(0x100 + at) + chr(0x101 + at) for at in range(length)]
    eye = np.eye(side, dtype=dtype)
    matrices = [rng.permutation(eye) * rng.choice([-1, 1], side).astype(dtype) for _ in terms]
    return f"{','.join(terms)}->{terms[0][0]}{terms[-1][1]}", matrices


def random_gates(rng, steps, lengths=(67, 128)):
    """The terms and shapes of a tensor and of gates that each replace up to two of its labels."""
    sizes = dict(zip(ascii_letters, [int(rng.choice(lengths)), *rng.choice([2, 3, 4], 4).tolist()]))
    state = list(sizes)
    terms = ["".join(rng.permutation(state))]
    for _ in range(steps):
        summed = list(rng.permutation(state[1:])[: rng.integers(1, 3)])
        made = list(ascii_letters[len(sizes) :][: rng.integers(len(state) < 5, 3)])
        sizes |= {label: int(rng.choice([2, 3, 5])) for label in made}
        state = [label for label in state if label not in summed] + made
        terms.append("".join(rng.permutation(summed + made)))
    equation = f"{','.join(terms)}->{''.join(rng.permutation(state))}"
    return equation, [[sizes[label] for label in term] for term in terms]


def in_turn(steps):
    return [(0, 1), *((0, n) for n in range(steps - 1, 0, -1))]
