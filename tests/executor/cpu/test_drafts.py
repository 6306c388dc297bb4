"""A draft must be indistinguishable from the tuned plan that later replaces it."""

import pickle

import numpy as np
import pytest

import einfold
from einfold.api import recall
from einfold.executor.cpu import kits
from einfold.executor.cpu.drafts import draft_for
from einfold.planner.parse import parse
from tests.oracle import assert_same, expected, random_array

LENGTHS = [(1, 2, 3, 4), (2, 2, 2, 2, 3), (1, 2, 3, 5, 8, 16, 17, 40), (2, 9, 32, 100, 250)]


def draft(equation, *operands):
    for dtype in {operand.dtype for operand in operands}:  # Loads its kernels.
        einfold.compile("ij,jk", (40, 40), (40, 40), dtypes=dtype)
    found = draft_for(parse(equation))
    return found and found(operands)


def random_pair(rng, lengths, most_terms):
    while True:
        labels = iter("abcdefghijklmnopqrstuvwxyz")
        counts = [rng.choice([0, 0, 0, 1, 2]), *rng.integers(rng.random() < 0.8, 4, 3)]
        batch, rows, columns, summed = ([next(labels) for _ in range(n)] for n in counts)
        sizes = {label: int(rng.choice(lengths)) for label in batch + rows + columns + summed}
        if np.prod(list(sizes.values()), dtype=float) <= most_terms:
            terms = [batch + rows + summed, batch + summed + columns, batch + rows + columns]
            a, b, c = ("".join(rng.permutation(term)) for term in terms)
            return f"{a},{b}->{c}", [[sizes[label] for label in term] for term in (a, b)]


def random_operand(rng, shape, dtype):
    """In any order, perhaps with gaps, and with digits that rounding loses."""
    order, gap = rng.permutation(len(shape)), int(rng.choice([1, 1, 1, 2]))
    stored = [shape[axis] for axis in order]
    values = rng.standard_normal([*stored, gap])
    values = values + 1j * rng.standard_normal(values.shape) if dtype in "FD" else values
    return values.astype(dtype)[..., 0].transpose(np.argsort(order))


@pytest.mark.parametrize("dtype", "fdFD")
def test_a_draft_has_the_bits_and_the_layout_of_the_tuned_plan(dtype):
    rng = np.random.default_rng(11)
    drafted = 0
    for number in range(400):
        equation, shapes = random_pair(rng, LENGTHS[number % 4], 2_000_000)
        operands = [random_operand(rng, shape, dtype) for shape in shapes]
        result = draft(equation, *operands)
        if result is not None:
            drafted += 1
            tuned = einfold.compile(equation, *operands)(*operands)
            assert (result.strides, result.shape) == (tuned.strides, tuned.shape), equation
            assert result.tobytes() == tuned.tobytes(), (equation, shapes)
    assert drafted > 200


@pytest.mark.parametrize("batch", [(2,), (3,), (17,), (2, 5)])
@pytest.mark.parametrize("equation", ["abij,abjk->abik", "iabj,bakj->kbia", "abji,jabk->abik"])
def test_a_draft_takes_a_batch_of_matrices(equation, batch):
    rng = np.random.default_rng(14)
    for rows, columns in [(9, 70), (70, 9), (40, 40)]:
        sizes = dict(zip("ab", (*batch, 1)), i=rows, j=33, k=columns)
        terms = equation.partition("->")[0].split(",")
        operands = [rng.standard_normal([sizes[label] for label in term]) for term in terms]
        result, tuned = draft(equation, *operands), einfold.compile(equation, *operands)(*operands)
        np.testing.assert_allclose(result, np.einsum(equation, *operands), atol=1e-12)
        assert (result.strides, result.tobytes()) == (tuned.strides, tuned.tobytes())


@pytest.mark.parametrize("workers", [1, 3, 16])
def test_a_draft_shares_its_work_among_any_number_of_workers(monkeypatch, workers):
    monkeypatch.setattr(kits, "worker_count", lambda: workers)
    rng = np.random.default_rng(15)
    equation = f"[batch{workers}]ij,[batch{workers}]jk->[batch{workers}]ik"  # A draft of its own.
    for batch, rows, columns in [
        (1, 9, 3000),
        (1, 3000, 9),
        (1, 250, 250),
        (5, 90, 130),
        (70, 30, 30),
    ]:
        a, b = random_array(rng, (batch, rows, 100)), random_array(rng, (batch, 100, columns))
        assert np.array_equal(draft(equation, a, b), a @ b)


def test_drafts_give_numpys_answers():
    rng = np.random.default_rng(12)
    for number in range(200):
        equation, shapes = random_pair(rng, LENGTHS[number % 4], 300_000)
        operands = [random_array(rng, shape, "fdFD"[number // 50]) for shape in shapes]
        if (result := draft(equation, *operands)) is not None:
            assert_same(result, expected(equation, *operands), equation)


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ij,jk->ik", np.ones((3, 1)), np.ones((4, 5))),
        ("ij,jk->ik", np.ones((3, 0)), np.ones((0, 5))),
        ("ij,jk->ik", np.ones((3, 4))[::-1], np.ones((4, 5))),
        ("ij,jk->ik", np.ones((3, 4), "f4"), np.ones((4, 5))),
        ("ij,jk->ik", np.ones((3, 4, 1)), np.ones((4, 5))),
        ("ij,jk->ik", np.ones((600, 600)), np.ones((600, 600))),
        ("ij,jk->i", np.ones((3, 4)), np.ones((4, 5))),
        ("ii,ik->ik", np.ones((3, 3)), np.ones((3, 5))),
        ("ij,jk->iik", np.ones((3, 4)), np.ones((4, 5))),
        ("...j,j->...", np.ones((3, 4)), np.ones(4)),
        ("[i+1],i->i", np.ones(3), np.ones(3)),
    ],
)
def test_a_draft_leaves_everything_else_to_the_planner(equation, a, b):
    assert draft(equation, a, b) is None


def test_a_draft_takes_a_dtype_that_was_pickled():
    a = pickle.loads(pickle.dumps(np.ones((20, 20))))
    assert np.array_equal(draft("ij,jk", a, np.ones((20, 20))), 20 * a)


def test_a_product_that_recurs_earns_a_tuned_plan_and_no_call_can_tell():
    rng = np.random.default_rng(13)
    a, b = rng.standard_normal((31, 7, 29)), rng.standard_normal((29, 33))
    equation = "αβγ,γδ->δαβ"
    first = draft(equation, a, b)
    assert einfold.einsum(equation, a, b).tobytes() == first.tobytes()
    assert equation not in recall.latest
    results = [einfold.einsum(equation, a, b) for _ in range(100)]
    assert equation in recall.latest
    assert {(each.strides, each.tobytes()) for each in results} == {
        (first.strides, first.tobytes())
    }
