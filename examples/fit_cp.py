"""Fit a CP decomposition, a sum of a few outer products, by gradient descent."""

import numpy as np

import einfold


def loss(factors, tensor):
    error = einfold.einsum("ir,jr,kr->ijk", *factors) - tensor
    return (error**2).sum() / (tensor**2).sum()


def descend(factors, velocities, tensor, rate=2.0, momentum=0.9):
    gradients = einfold.grad(loss)(factors, tensor)
    velocities = [momentum * v - rate * g for v, g in zip(velocities, gradients)]
    return [factor + v for factor, v in zip(factors, velocities)], velocities


def fit(tensor, rank, steps=400, seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.normal(scale=0.3, size=(length, rank)) for length in tensor.shape]
    velocities = [np.zeros_like(factor) for factor in factors]
    step = einfold.jit(descend)  # Traced and planned once.
    for _ in range(steps):
        factors, velocities = step(factors, velocities, tensor)
    return factors


def main():
    rng = np.random.default_rng(1)
    tensor = einfold.einsum("ir,jr,kr->ijk", *(rng.normal(size=(n, 3)) for n in (20, 30, 40)))
    factors = fit(tensor, rank=3)
    print(f"relative error: {np.sqrt(loss(factors, tensor)):.1e}")


if __name__ == "__main__":
    main()
