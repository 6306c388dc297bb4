"""Whole functions to compile. Each takes a library's `xp`, `einsum`, `grad` and `vmap`, and gives
the function, its arguments' shapes and their dtype."""

from typing import Any

Case = tuple[Any, list[tuple[int, ...]], str]


def doubles_residual(k: Any) -> Case:
    def swap_ij(x: Any) -> Any:
        return x - x.transpose(1, 0, 2, 3)

    def swap_ab(x: Any) -> Any:
        return x - x.transpose(0, 1, 3, 2)

    def residual(t: Any, oovv: Any, oooo: Any, vvvv: Any, ovvo: Any) -> Any:
        r = oovv + 0.5 * k.einsum("abcd,ijcd->ijab", vvvv, t)
        r += 0.5 * k.einsum("klij,klab->ijab", oooo, t)
        r += 0.25 * k.einsum("klcd,ijcd,klab->ijab", oovv, t, t)
        r += swap_ij(swap_ab(k.einsum("kbcj,ikac->ijab", ovvo, t)))
        r += swap_ij(k.einsum("klcd,ikac,jlbd->ijab", oovv, t, t))
        r -= 0.5 * swap_ij(k.einsum("klcd,ikdc,ljab->ijab", oovv, t, t))
        return r - 0.5 * swap_ab(k.einsum("klcd,lkac,ijdb->ijab", oovv, t, t))

    o, v = 10, 28
    return residual, [(o, o, v, v), (o, o, v, v), (o, o, o, o), (v, v, v, v), (o, v, v, o)], "f8"


def attention(k: Any) -> Case:
    def attend(q: Any, keys: Any, values: Any) -> Any:
        scores = k.einsum("bqhd,bkhd->bhqk", q, keys) * 0.125
        weights = k.xp.exp(scores - scores.max(axis=-1, keepdims=True))
        return k.einsum("bhqk,bkhd->bqhd", weights / weights.sum(axis=-1, keepdims=True), values)

    return attend, [(4, 256, 8, 32)] * 3, "f4"


def feed_forward_block(k: Any) -> Case:
    def block(x: Any, up: Any, down: Any) -> Any:
        centred = x - x.mean(axis=-1, keepdims=True)
        normed = centred / k.xp.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)
        h = k.einsum("btd,df->btf", normed, up)
        h = 0.5 * h * (1 + k.xp.tanh(0.7978845 * (h + 0.044715 * h**3)))
        return x + k.einsum("btf,fd->btd", h, down)

    return block, [(8, 128, 256), (256, 1024), (1024, 256)], "f4"


def kernel_sum(k: Any) -> Case:
    def apply(x: Any, y: Any, b: Any) -> Any:
        squares = (x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1)
        return k.einsum("ij,jv->iv", k.xp.exp(2 * k.einsum("id,jd->ij", x, y) - squares), b)

    return apply, [(3000, 3), (3000, 3), (3000, 4)], "f4"


def stencil(k: Any) -> Case:
    def diffuse(u: Any) -> Any:
        for _ in range(3):
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            u = u[1:-1, 1:-1] + 0.1 * (around - 4 * u[1:-1, 1:-1])
        return u

    return diffuse, [(1000, 1000)], "f4"


def per_sample_gradients(k: Any) -> Case:
    def loss(up: Any, down: Any, x: Any) -> Any:
        return (k.einsum("ch,h->c", up, k.xp.tanh(k.einsum("hi,i->h", down, x))) ** 2).sum()

    return k.vmap(k.grad(loss, 1), (None, None, 0)), [(10, 32), (32, 64), (256, 64)], "f4"


def gradient_of_a_ring(k: Any) -> Case:
    labels = "abcdefghijklmnopqrstuvwx"
    equation = ",".join(a + b for a, b in zip(labels, labels[1:] + labels[0])) + "->"
    every = tuple(range(len(labels)))
    return k.grad(lambda *ring: k.einsum(equation, *ring), every), [(8, 8)] * len(labels), "f8"


def gradient_of_a_cp_fit(k: Any) -> Case:
    def loss(a: Any, b: Any, c: Any, tensor: Any) -> Any:
        return ((k.einsum("ir,jr,kr->ijk", a, b, c) - tensor) ** 2).sum()

    return k.grad(loss, (0, 1, 2)), [(120, 8), (130, 8), (140, 8), (120, 130, 140)], "f8"


CASES = (
    doubles_residual,
    attention,
    feed_forward_block,
    kernel_sum,
    stencil,
    per_sample_gradients,
    gradient_of_a_ring,
    gradient_of_a_cp_fit,
)
