"""What `vmap` costs beside batching by hand, and a gradient beside its forward contraction."""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import einfold
from benchmarks.report import duration, table, write_sections
from einfold import einsum, grad, vmap

_PAGE = Path(__file__).parent.parent / "docs/programs.md"
# A GPU gets more work, so that a call takes about as long as on a CPU.
_GPU_BATCHES, _GPU_SIDES = 32, 8
_ROUNDS, _SECONDS_PER_ROUND = 5, 0.04


def times(xp: Any, *calls: Callable[[], Any]) -> list[float]:
    """The median time of each call. They take turns, so that all meet the same noise."""
    wait = (lambda: None) if xp is np else xp.cuda.runtime.deviceSynchronize
    found: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, seconds in zip(calls, found):
            call()
            end = time.perf_counter() + _SECONDS_PER_ROUND
            while (start := time.perf_counter()) < end:
                call()
                wait()
                seconds.append(time.perf_counter() - start)
    return list(map(median, found))


def _batches(xp: Any) -> Iterator[tuple[str, Any, Any, tuple[Any, ...]]]:
    """Each is a name, a mapped function, the same batched by hand, and their arguments."""
    rng, more = xp.random.default_rng(0), 1 if xp is np else _GPU_BATCHES

    def draw(*shapes: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple(rng.standard_normal(shape, np.float32) / 10 for shape in shapes)

    def attention(b: str) -> Any:
        def function(q: Any, k: Any, v: Any) -> Any:
            scores = einsum(f"{b}htd,{b}hsd->{b}hts", q, k) / 8
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            return einsum(f"{b}hts,{b}hsd->{b}htd", scores / scores.sum(-1, keepdims=True), v)

        return function

    def layers(b: str) -> Any:
        return lambda x, u, v: einsum(f"{b}h,ho->{b}o", np.tanh(einsum(f"{b}i,ih->{b}h", x, u)), v)

    def error(w: Any, x: Any, y: Any) -> Any:
        return ((np.tanh(einsum("oi,i->o", w, x)) - y) ** 2).sum()

    def gradients_by_hand(w: Any, x: Any, y: Any) -> Any:
        h = np.tanh(einsum("oi,bi->bo", w, x))
        return einsum("bo,bi->boi", 2 * (h - y) * (1 - h * h), x)

    product = vmap(lambda a, b: einsum("ij,jk->ik", a, b))
    for count, side in ((256 * more, 64), (8, 8)):
        yield (
            f"{count:,} products of {side}×{side} matrices",
            product,
            lambda a, b: einsum("bij,bjk->bik", a, b),
            draw(*[(count, side, side)] * 2),
        )
    yield (
        f"{4096 * more:,} vectors through three shared matrices",
        vmap(lambda x, *ms: einsum("i,ij,jk,kl->l", x, *ms), (0, None, None, None)),
        lambda x, *ms: einsum("bi,ij,jk,kl->bl", x, *ms),
        draw((4096 * more, 256), *[(256, 256)] * 3),
    )
    yield (
        f"Two dense layers, {512 * more:,} samples",
        vmap(layers(""), (0, None, None)),
        layers("b"),
        draw((512 * more, 256), (256, 1024), (1024, 256)),
    )
    yield (
        f"Attention, {16 * more} samples",
        vmap(attention("")),
        attention("b"),
        draw(*[(16 * more, 8, 128, 64)] * 3),
    )
    yield (
        f"32 rows of a shared table, {1024 * more:,} samples",
        vmap(lambda rows, at: einfold.take(rows, at, 0), (None, 0)),
        lambda rows, at: rows.take(at, 0),
        (*draw((50_000, 128)), rng.integers(0, 50_000, (1024 * more, 32))),
    )
    yield (
        f"Per-sample gradients of a layer, {128 * more:,} samples",
        vmap(grad(error), (None, 0, 0)),
        gradients_by_hand,
        draw((256, 256), *[(128 * more, 256)] * 2),
    )


def batching(xp: Any) -> str:
    rows = []
    for name, mapped, by_hand, arrays in _batches(xp):
        program = einfold.Program.trace(mapped, *arrays)
        calls = [lambda f=f, arrays=arrays: f(*arrays) for f in (by_hand, mapped, program)]
        assert all(xp.allclose(call(), calls[0](), 1e-3, 1e-5) for call in calls), name
        hand, *ours = times(xp, *calls)
        rows.append([name, duration(hand), *(f"{seconds / hand:.2f}" for seconds in ours)])
    return table(["Work", "By hand", "`vmap`", "As a `Program`"], rows)


def _networks(xp: Any) -> Iterator[tuple[str, list[list[Any]], int, str]]:
    """Each is a name, the operands' labels, the size of a label, and a semiring."""

    def ring(count: int) -> list[list[Any]]:
        return [[n, (n + 1) % count] for n in range(count)]

    def grid(side: int) -> list[list[Any]]:
        sites = [(x, y) for x in range(side) for y in range(side)]
        return [
            [(*sorted((a, b)),) for b in sites if abs(a[0] - b[0]) + abs(a[1] - b[1]) == 1]
            for a in sites
        ]

    side = 256 if xp is np else 256 * _GPU_SIDES
    for count in (4, 16, 64):
        yield f"A ring of {count} matrices of side {side}", ring(count), side, "sum-product"
    yield "A ring of 200 matrices of side 8", ring(200), 8, "sum-product"
    if xp is np:  # A GPU would compile a hundred kernels for it.
        yield "A 6×6 grid with bonds of 6", grid(6), 6, "sum-product"
    for semiring in ("log", "max-plus"):
        yield f"A ring of 16 of side {side // 2}, `{semiring}`", ring(16), side // 2, semiring


def gradients(xp: Any) -> str:
    rows, rng = [], xp.random.default_rng(0)
    for name, terms, size, semiring in _networks(xp):
        scale = 2 / size ** (sum(map(len, terms)) / len(terms) / 2)  # The result stays near 1.
        arrays = [rng.random((size,) * len(term)) * scale for term in terms]

        def forward(operands: Any, terms: Any = terms, semiring: str = semiring) -> Any:
            return einsum(
                *(x for pair in zip(operands, terms) for x in pair), [], semiring=semiring
            )

        program = einfold.Program.trace(grad(forward), arrays)
        work = program.multiply_adds / einfold.Program.trace(forward, arrays).multiply_adds
        calls = [lambda f=f, arrays=arrays: f(arrays) for f in (forward, grad(forward), program)]
        once, *ours = times(xp, *calls)
        rows.append([name, duration(once), f"{work:.2f}", *(f"{t / once:.1f}" for t in ours)])
    return table(["Network", "Forward", "Multiply-adds", "`grad`", "As a `Program`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--write", action="store_true", help="update the docs' tables")
    arguments = parser.parse_args()
    xp = np if arguments.device == "cpu" else __import__("cupy")
    sections = {
        f"{each.__name__} on a {arguments.device}": each(xp) for each in (batching, gradients)
    }
    print("\n\n".join(f"## {name}\n\n{body}" for name, body in sections.items()))
    if arguments.write:
        write_sections(_PAGE, sections)


if __name__ == "__main__":
    main()
