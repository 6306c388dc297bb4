"""Compiled functions beside JAX and eager arrays, and what batches, gradients and few bits cost."""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np

import einfold
from benchmarks.functions import CASES
from benchmarks.report import duration, table, write_sections
from einfold import einsum, grad, vmap

_DOCS = Path(__file__).parent.parent / "docs"
# A GPU gets more work, so that a call takes about as long as on a CPU.
_GPU_BATCHES, _GPU_SIDES = 32, 8
_ROUNDS, _SECONDS_PER_ROUND, _SECONDS_TO_SETTLE = 5, 0.04, 0.3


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


def _first_and_later(
    function: Any, arrays: Sequence[Any], wait: Callable[[Any], Any]
) -> tuple[float, float, Any]:
    """The first call's time, the median of later ones, and the result."""
    seconds = []
    while len(seconds) < 6 or sum(seconds[1:]) < _ROUNDS * _SECONDS_PER_ROUND:
        time.sleep(_SECONDS_TO_SETTLE * (len(seconds) < 2))  # Other libraries' threads spin on.
        start = time.perf_counter()
        wait(result := function(*arrays))
        seconds.append(time.perf_counter() - start)
    return seconds[0], median(seconds[1:]), result[0] if isinstance(result, tuple) else result


def compiled(xp: Any) -> str:
    import jax
    import opt_einsum

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    ours = SimpleNamespace(xp=np, einsum=einsum, grad=grad, vmap=vmap)
    theirs = SimpleNamespace(xp=jax.numpy, einsum=jax.numpy.einsum, grad=jax.grad, vmap=jax.vmap)
    plain = SimpleNamespace(xp=xp, einsum=opt_einsum.contract)
    wait = id if xp is np else lambda _: xp.cuda.runtime.deviceSynchronize()
    rows, rng = [], np.random.default_rng(0)
    for case in CASES:
        function, shapes, dtype = case(ours)
        given = [(0.4 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]
        arrays, for_jax = list(map(xp.asarray, given)), list(map(jax.numpy.asarray, given))
        first, later, got = _first_and_later(einfold.jit(function), arrays, wait)
        *peer, want = _first_and_later(jax.jit(case(theirs)[0]), for_jax, jax.block_until_ready)
        assert xp.allclose(got, xp.asarray(np.asarray(want)), 1e-3, 1e-3 * float(abs(want).max()))
        is_eager = "gradient" not in case.__name__
        eager = _first_and_later(case(plain)[0], arrays, wait)[1] if is_eager else 0
        ratios = f"{peer[1] / later:.2f}", f"{eager / later:.2f}" if is_eager else ""
        name = case.__name__.replace("_", " ").capitalize().replace(" cp ", " CP ")
        rows.append([name, duration(later), *ratios, duration(first), duration(peer[0])])
    return table(["Function", "einfold", "JAX", "Eager", "First call", "JAX's first"], rows)


def weights(xp: Any) -> str:
    rows, rng = [], xp.random.default_rng(0)
    for side in (2048, 4096, 8192):
        w, x = rng.standard_normal((side, side), np.float32), xp.ones(side, np.float32)
        kinds = w, einfold.quantize(w, 8), einfold.quantize(w, 4)
        full, *ours = times(xp, *(partial(einsum, "ij,j->i", each, x) for each in kinds))
        rows.append([f"{side:,}×{side:,}", duration(full), *(f"{full / n:.1f}" for n in ours)])
    return table(["Matrix", "float32", "8 bits", "4 bits"], rows)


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
        program = einfold.jit(mapped)
        calls = [lambda f=f, arrays=arrays: f(*arrays) for f in (by_hand, mapped, program)]
        assert all(xp.allclose(call(), calls[0](), 1e-3, 1e-5) for call in calls), name
        hand, *ours = times(xp, *calls)
        rows.append([name, duration(hand), *(f"{seconds / hand:.2f}" for seconds in ours)])
    return table(["Work", "By hand", "`vmap`", "Under `jit`"], rows)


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

        program = einfold.jit(grad(forward))
        work = (
            program.trace(arrays).multiply_adds
            / einfold.Program.trace(forward, arrays).multiply_adds
        )
        calls = [lambda f=f, arrays=arrays: f(arrays) for f in (forward, grad(forward), program)]
        once, *ours = times(xp, *calls)
        rows.append([name, duration(once), f"{work:.2f}", *(f"{t / once:.1f}" for t in ours)])
    return table(["Network", "Forward", "Multiply-adds", "`grad`", "Under `jit`"], rows)


_TABLES = {
    "compiled": (compiled, "programs.md"),
    "batching": (batching, "derivatives.md"),
    "gradients": (gradients, "derivatives.md"),
    "weights": (weights, "weights.md"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(_TABLES)}; by default all")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--write", action="store_true", help="update the docs' tables")
    arguments = parser.parse_args()
    xp = np if arguments.device == "cpu" else __import__("cupy")
    if unknown := set(arguments.tables) - _TABLES.keys():
        parser.error(f"there is no table {min(unknown)!r}")
    for name in arguments.tables or _TABLES:
        measure, page = _TABLES[name]
        title, body = f"{name} on a {arguments.device}", measure(xp)
        print(f"## {title}\n\n{body}\n", flush=True)
        if arguments.write:
            write_sections(_DOCS / page, {title: body})


if __name__ == "__main__":
    main()
