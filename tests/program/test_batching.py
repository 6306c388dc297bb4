import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from einfold import Program, einsum, vmap

RNG = np.random.default_rng(0)


def test_the_order_is_planned_again_with_the_batch():
    def through(x, a, b):
        return einsum("i,ij,jk->k", x, a, b)

    xs, a = RNG.normal(size=(1000, 10)), RNG.normal(size=(10, 10))
    assert Program.trace(through, xs[0], a, a).multiply_adds == 2 * 10**2
    batched = Program.trace(vmap(through, (0, None, None)), xs, a, a)
    assert batched.multiply_adds == 10**3 + 1000 * 10**2
    assert_allclose(batched(xs, a, a), xs @ a @ a)

    slope = einfold.grad(lambda *given: (through(*given) ** 2).sum())
    batched = Program.trace(vmap(slope, (0, None, None)), xs, a, a)
    assert batched.multiply_adds == 10**3 + 2 * 1000 * 10**2
    assert_allclose(batched(xs, a, a), 2 * xs @ a @ a @ a.T @ a.T)


def test_it_nests_with_any_axes_and_closes_over_an_outer_batch(on_device):
    xs, ys = RNG.normal(size=(3, 4, 5)), RNG.normal(size=(2, 3))

    def outer(x, ys):
        return vmap(lambda y: (np.tanh(y @ x), x.sum()), out_axes=(1, None))(ys)

    products, sums = on_device(vmap(outer, (1, None), (-2, 0)), xs, ys)
    assert_allclose(products, np.tanh(np.einsum("bi,iaj->jab", ys, xs)))
    assert_allclose(sums, xs.sum((0, 2)))


def test_data_and_indices_are_batched_at_different_levels(on_device):
    tables, at = RNG.normal(size=(2, 5, 3)), RNG.integers(-5, 5, (4, 6))
    rows = vmap(vmap(lambda t, i: einfold.take(t, i, 0), (None, 0)), (0, None))
    assert_array_equal(on_device(rows, tables, at), tables[:, at])


@pytest.mark.parametrize("size", [0, 1])
def test_a_batch_may_be_empty_or_single_and_a_result_constant(size):
    def function(x):
        best = einfold.grad(lambda x: einsum("i,i->", x, x, semiring="max-plus"))(x)
        return einfold.take(x, [0]) * (x @ x) + x.max() + best, np.ones(2)

    varying, constant = vmap(function)(np.tile([1.0, 2, 3], (size, 1)))
    assert_array_equal(varying, np.tile([17.0, 17, 19], (size, 1)), strict=True)
    assert_array_equal(constant, np.ones((size, 2)), strict=True)


def test_what_is_not_mapped_reaches_the_function_as_it_is():
    def function(named, word, *, times):
        return named["x"] * named["scale"] * times * len(word)

    mapped = vmap(function, ({"x": 1, "scale": None}, None))
    got = mapped({"x": np.ones((2, 3), np.float32), "scale": 0.5}, "four", times=3)
    assert_array_equal(got, np.full((3, 2), 6, np.float32), strict=True)


def test_a_captured_array_is_read_afresh_on_every_call():
    weights = np.ones(2000)
    total = vmap(lambda x: (x * weights).sum())
    assert total(np.ones(1)) == 2000
    weights[:] = 2
    assert total(np.ones(1)) == 4000


@pytest.mark.parametrize(
    ("in_axes", "out_axes", "message"),
    [
        ((0, 1), 0, "2 in array 0 and 3 in array 1"),
        (None, 0, "no axis"),
        (2, 0, "axis 2 is out of range"),
        (0, 2, "axis 2 is out of range"),
        ((0,), 0, "in_axes must match a tuple with 2"),
        (0, None, "result 0 varies with the batch"),
        (0, (0, 0), "out_axes"),
        ("0", 0, "in integers"),
    ],
)
def test_wrong_axes_are_named(in_axes, out_axes, message):
    with pytest.raises(einfold.EinfoldError, match=message):
        vmap(np.add, in_axes, out_axes)(np.ones((2, 3)), np.ones((2, 3)))


def test_a_list_of_results_stays_a_list_when_none_has_a_batch():
    mapped = einfold.vmap(lambda a, b: [a.sum(), 2.0], in_axes=(None, 0))
    total, number = mapped(np.ones(3), np.ones(4))
    assert (total.tolist(), number.tolist()) == ([3] * 4, [2] * 4)
