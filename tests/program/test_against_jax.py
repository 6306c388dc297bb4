"""Derivatives where finite differences cannot judge them: at ties and at zeros."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold

jax = pytest.importorskip("jax")
X = np.array([[2, 0, 3, 3, -1], [0, 2, 0, 2, 4]], np.float32)
AT = np.array([1, 1, 0, 1, 4])


def scattered(name, ufunc):
    def function(xp, x):
        if xp is not np:
            return getattr(x[1].at[AT], name)(x[0])
        result = x[1].copy()
        ufunc.at(result, AT, x[0])
        return result

    return function


def test_gradients_at_ties_and_zeros(on_device):
    def loss(xp, x):
        parts = [xp.sort(x), xp.prod(x, 1), xp.cumprod(x, 1), xp.sign(x) * x]
        parts += [scattered("max", np.maximum)(xp, x), scattered("min", np.minimum)(xp, x)]
        return sum((part.ravel() * np.arange(1, part.size + 1, dtype="f4")).sum() for part in parts)

    want = jax.jit(jax.value_and_grad(lambda x: loss(jax.numpy, x)))(X)
    for got, expected in zip(on_device(einfold.value_and_grad(lambda x: loss(np, x)), X), want):
        assert_allclose(got, expected, 1e-6)


def test_a_scattered_product_has_the_derivatives_of_its_factors_at_zeros():
    """JAX differentiates that scatter only without repeats, so it gets the product written out."""

    def by_hand(x):
        return x[1, 0] * x[0, 2] + x[1, 1] * x[0, 0] * x[0, 1] * x[0, 3] + x[1, 4] * x[0, 4]

    slope = einfold.grad(lambda x: scattered("", np.multiply)(np, x)[[0, 1, 4]].sum())
    x, direction = X * np.float32([[0, 1, 1, 1, 1], [1] * 5]), X + 1
    for point in (X, x):
        want = jax.jit(lambda x: jax.jvp(jax.grad(by_hand), (x,), (direction,)))(point)
        assert_allclose(einfold.jvp(slope, (point,), (direction,)), want)
