"""Python objects whose product depends on the order of its factors."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

import einfold


class Words:
    """A sum of words, which multiply by being joined."""

    def __init__(self, words):
        self.words = Counter(words)

    def __mul__(self, other):
        return Words(a + b for a, b in product(self.words.elements(), other.words.elements()))

    def __add__(self, other):
        return Words(self.words + getattr(other, "words", Counter()))

    __radd__ = __add__

    def __eq__(self, other):
        return self.words == other.words


def words(*shapes):
    return [
        np.array([Words([f"{name}{n}"]) for n in range(np.prod(shape, dtype=int))]).reshape(shape)
        for name, shape in zip("abcdefg", shapes)
    ]


CASES = [
    ("i,j->ji", [(2,), (3,)]),
    ("ij,jk,k->i", [(4, 3), (3, 4), (4,)]),
    ("ij,kl,jk,l->i", [(3, 2), (3, 2), (2, 3), (2,)]),
    ("i,jk,,i,k->j", [(3,), (2, 2), (), (3,), (2,)]),
]


@pytest.mark.parametrize(("equation", "shapes"), CASES)
def test_factors_keep_their_written_order(equation, shapes):
    operands = words(*shapes)
    want = np.einsum(equation, *operands)
    backwards = [(n - 1, 0) for n in range(len(shapes), 1, -1)]
    plan = einfold.plan(equation, *shapes, max_size=2)
    for optimize in ("auto", "anneal", False, "greedy", backwards, plan):
        for limit in ({}, {"max_size": 2}, {"memory_limit": 2**20}):
            assert (einfold.einsum(equation, *operands, optimize=optimize, **limit) == want).all()
    constants = {0: operands[0], len(shapes) - 1: operands[-1]}
    compiled = einfold.compile(equation, *operands[1:-1], constants=constants)
    assert (compiled(*operands[1:-1]) == want).all()
    assert (einfold.compile(equation, *shapes, dtypes=object)(*operands) == want).all()


@pytest.mark.parametrize("optimize", ["auto", False, [(0, 2), (0, 1)]])
def test_factors_keep_their_order_under_a_window(optimize):
    taps, gain, signal = words((2,), (4,), (5,))
    want = [sum(taps[k] * gain[x] * signal[x + k] for k in range(2)) for x in range(4)]
    assert einfold.einsum("k,x,[x+k]->x", taps, gain, signal, optimize=optimize).tolist() == want
    want = [sum(signal[x + k] * taps[k] for k in range(2)) for x in range(4)]
    assert einfold.einsum("[x+k],k->x", signal, taps).tolist() == want


def test_a_program_does_not_take_one_product_for_its_reverse():
    def both(a, b, c, einsum=einfold.einsum):
        return einsum("i,i,i->i", a, b, c), einsum("i,i,i->i", b, a, c), einsum("i,i->i", b, a)

    operands = words((2,), (2,), (2,))
    got = einfold.Program.trace(both, *operands)(*operands)
    assert (np.array(got) == np.array(both(*operands, einsum=np.einsum))).all()


def test_large_integers_are_still_contracted_in_a_good_order():
    """From left to right, the first 70 vectors would make 2**70 elements."""
    vector = np.array([2**40, 1], object)
    arguments = [x for label in [*range(70)] * 2 for x in (vector, [label])]
    assert einfold.einsum(*arguments, []) == (2**80 + 1) ** 70
    assert einfold.compile(*arguments, [])(*arguments[::2]) == (2**80 + 1) ** 70
