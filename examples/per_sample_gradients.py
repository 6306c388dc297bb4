"""The gradient of an attention layer's loss for each sample of a batch, in one request.

Start `einfold serve`, and then: python examples/per_sample_gradients.py http://localhost:8000
"""

import sys

import numpy as np

import einfold

HEADS, WIDTH, LENGTH, BATCH = 4, 32, 16, 8


def attention(weights, x):
    q, k, v = (einfold.einsum("tm,hmd->htd", x, weights[name]) for name in "qkv")
    scores = einfold.einsum("htd,hsd->hts", q, k) / q.shape[-1] ** 0.5
    scores = np.exp(scores - einfold.stop_gradient(scores.max(-1, keepdims=True)))
    shares = scores / scores.sum(-1, keepdims=True)
    return einfold.einsum("hts,hsd,hmd->tm", shares, v, weights["o"])


def loss(weights, x, target):
    return ((attention(weights, x) - target) ** 2).sum()


per_sample_gradients = einfold.vmap(einfold.grad(loss), in_axes=(None, 0, 0))


def draw(seed=0):
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(scale=0.2, size=(HEADS, WIDTH, WIDTH // HEADS)) for name in "qkvo"}
    return weights, *rng.normal(size=(2, BATCH, LENGTH, WIDTH))


def main(url):
    weights, inputs, targets = draw()
    with einfold.Client(url) as client:
        resident = {name: client.put(f"attention/{name}", w) for name, w in weights.items()}
        gradients = client.run(per_sample_gradients, resident, inputs, targets)
    norms = np.sqrt(sum((each**2).sum((1, 2, 3)) for each in gradients.values()))
    print("the norm of each sample's gradient:", norms.round(1))
    return gradients


if __name__ == "__main__":
    main(*sys.argv[1:] or ["http://localhost:8000"])
