"""Contractions with a sparse operand, beside what one would write by hand: SciPy on a CPU, and on a
GPU cuSPARSE, through PyTorch."""

import argparse
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

import einfold
from benchmarks.report import duration, table, write_sections

_PAGE = Path(__file__).parents[1] / "docs/sparse.md"
_rng = np.random.default_rng(0)


def _scattered(shape: tuple[int, ...], count: int, skew: float = 1) -> Any:
    """With a `skew` over 1 the entries crowd towards index 0, as a real graph's do at its hubs."""
    indices = [(length * _rng.random(count) ** skew).astype(np.int32) for length in shape]
    array = sp.coo_array((_rng.random(count), indices), shape)
    array.sum_duplicates()
    return array.tocsr() if len(shape) == 2 else array


def _cases() -> Iterator[tuple[str, str, tuple[Any, ...], Callable[..., Any]]]:
    fields = _rng.random((120, 64_800))
    weights = _scattered((16_200, 64_800), 4 * 16_200)
    yield "Regridding 120 fields", "no,to->tn", (weights, fields), lambda w, x: (w @ x.T).T

    nodes = 100_000
    graph, features = _scattered((nodes, nodes), 10**6, 2), _rng.random((nodes, 64))
    vector, layer = _rng.random(nodes), _rng.random((64, 16))
    yield "A matrix by a vector", "ij,j->i", (graph, vector), lambda a, x: a @ x
    yield "Its transpose by a vector", "ij,i->j", (graph, vector), lambda a, x: a.T @ x
    yield "A matrix by 64 columns", "ij,jk->ik", (graph, features), lambda a, x: a @ x
    yield "Its transpose by 64 columns", "ij,ik->jk", (graph, features), lambda a, x: a.T @ x
    yield "A graph layer", "ij,jk,kl->il", (graph, features, layer), lambda a, x, w: a @ (x @ w)

    def scores(a: Any, u: Any, v: Any) -> Any:
        dots = np.einsum("nk,nk->n", u[a.tocoo().row], v[a.indices])
        return sp.csr_array((a.data * dots, a.indices, a.indptr), a.shape)

    yield "A sampled product", "ij,ik,jk->ij", (graph, features, features), scores

    yield (
        "Quadratic forms",
        "ik,ij,jk->k",
        (features, graph, features),
        lambda x, a, y: np.einsum("ik,ik->k", x, a @ y),
    )

    links = _scattered((20_000, 20_000), 240_000)
    yield "Two sparse matrices", "ij,jk->ik", (links, links), lambda a, b: a @ b
    yield "Their elementwise product", "ij,ij->ij", (links, links), lambda a, b: a * b
    yield "Triangles", "ij,jk,ik->", (links,) * 3, lambda a, b, c: ((a @ b) * c).sum()

    tensor = _scattered((3000, 4000, 500), 500_000)
    rows, *others = tensor.coords
    sums = sp.csr_array((tensor.data, (rows, np.arange(tensor.nnz))), (3000, tensor.nnz))
    operands = tensor, _rng.random((4000, 16)), _rng.random((500, 16))
    yield (
        "A CP step",
        "ijk,jr,kr->ir",
        operands,
        lambda _, b, c: sums @ (b[others[0]] * c[others[1]]),
    )

    coupling, pair = _scattered((16, 16, 40), 400), _rng.random((2, 20_000, 16))
    flat = coupling.toarray().reshape(256, 40)
    yield (
        "An equivariant layer's tensor product",
        "ijk,bi,bj->bk",
        (coupling, *pair),
        lambda _, x, y: (x[:, :, None] * y[:, None]).reshape(-1, 256) @ flat,
    )

    small = _scattered((100, 100), 500), _rng.random(100)
    yield "500 entries by a vector", "ij,j->i", small, lambda a, x: a @ x


def _seconds(call: Callable[[], Any], wait: Callable[[], None] = lambda: None) -> float:
    """The median of a round of calls, after one that is not counted."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.15:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _peak(call: Callable[[], Any]) -> str:
    einfold.release_memory()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 2**20:.0f}"


def on_a_cpu() -> str:
    rows = []
    for name, equation, operands, by_hand in _cases():
        calls = partial(by_hand, *operands), partial(einfold.einsum, equation, *operands)
        want, got = (call() for call in calls)
        assert abs(got - want).max() <= 1e-9 * abs(want).max(), name
        theirs = _seconds(calls[0])
        time.sleep(0.2)  # BLAS's threads spin for a while.
        ours, peaks = _seconds(calls[1]), " / ".join(map(_peak, calls))
        times = duration(theirs), duration(ours), f"**{theirs / ours:.2f}**"
        rows.append([name, f"`{equation}`", *times, peaks])
    return table(["Case", "Equation", "SciPy", "einfold", "Speed", "MiB, SciPy / einfold"], rows)


class _GpuCase(NamedTuple):
    nodes: int
    degree: int
    columns: int
    skew: int = 1
    dtype: str = "float32"
    index: str = "int32"
    product: str = "CSR"
    """Or else `"COO"`, `"transposed"` or `"sampled"`."""


_GPU_CASES = (
    _GpuCase(100_000, 10, 64, skew=2),
    _GpuCase(100_000, 10, 64, skew=2, dtype="float64"),
    _GpuCase(100_000, 100, 128),
    _GpuCase(1_000_000, 10, 16),
    _GpuCase(1_000_000, 10, 64, skew=3, index="int64"),
    _GpuCase(1_000_000, 10, 256),
    _GpuCase(10_000, 1000, 47),
    _GpuCase(10_000, 10, 64),
    _GpuCase(1_000_000, 10, 1),
    *(_GpuCase(1_000_000, 10, 64, product=name) for name in ("transposed", "sampled")),
    _GpuCase(1_000_000, 10, 64, index="int64", product="COO"),
)


def _gpu_calls(case: _GpuCase) -> tuple[Callable[[], Any], ...]:
    """PyTorch's, and einfold's."""
    import torch

    nodes, count, dtype = case.nodes, case.nodes * case.degree, getattr(torch, case.dtype)
    indices = (nodes * torch.rand(2, count, device="cuda") ** case.skew).long() % nodes
    values = torch.rand(count, device="cuda", dtype=dtype)
    a = torch.sparse_coo_tensor(indices, values, (nodes, nodes)).coalesce()
    if case.product != "COO":
        a = a.to_sparse_csr()
        held = (x.to(getattr(torch, case.index)) for x in (a.crow_indices(), a.col_indices()))
        a = torch.sparse_csr_tensor(*held, a.values(), a.shape)
    x = torch.rand(nodes, case.columns, device="cuda", dtype=dtype).squeeze(1)
    if case.product == "sampled":
        return (
            lambda: torch.sparse.sampled_addmm(a, x, x.T, beta=0).values() * a.values(),
            lambda: einfold.einsum("ij,ik,jk->ij", a, x, x).values(),
        )
    if case.product == "transposed":
        return partial(torch.matmul, a.t(), x), partial(einfold.einsum, "ij,ik->jk", a, x)
    return partial(torch.matmul, a, x), partial(einfold.einsum, "ij,j...->i...", a, x)


def _gpu_row(case: _GpuCase) -> list[Any]:
    import torch

    calls, wait = _gpu_calls(case), torch.cuda.synchronize
    torch.testing.assert_close(calls[1](), calls[0](), rtol=1e-3, atol=1e-3)
    theirs, ours = (_seconds(call, wait) for call in calls)
    degree = f"{case.degree:,}{', with hubs' * (case.skew > 1)}"
    sizes = case.product, f"{case.nodes:,}", degree, case.columns, f"{case.dtype}, {case.index}"
    return [*sizes, duration(theirs), duration(ours), f"**{theirs / ours:.2f}**"]


def on_a_gpu() -> str:
    warnings.filterwarnings("ignore", "Sparse")
    sizes = "Product", "Rows", "Entries a row", "Columns", "Dtypes"
    return table([*sizes, "cuSPARSE", "einfold", "Speed"], list(map(_gpu_row, _GPU_CASES)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--write", action="store_true", help="update the docs' table")
    arguments = parser.parse_args()
    body = on_a_cpu() if arguments.device == "cpu" else on_a_gpu()
    print(body)
    if arguments.write:
        write_sections(_PAGE, {f"sparse on a {arguments.device}": body})


if __name__ == "__main__":
    main()
