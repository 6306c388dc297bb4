"""Host operands that pass through a GPU in chunks: `python -m benchmarks.streaming`.

"Transfer" is the time that CuPy takes to upload the operands and download the result, once each.
"Upload" is the time to upload the operands once from pinned memory, and "arithmetic" that of the
contraction whole, with its operands on the GPU. The floor is the slower of those two.
"""

import time

import cupy
import cupyx

import einfold
from benchmarks.report import duration, table
from einfold.planner.render import count_chunks

_ROUNDS = 3
CASES = [
    ("Two 275 MiB matrices", "ij,jk->ik", [(6002, 6002)] * 2, "64MiB"),
    ("Two 1.1 GiB matrices", "ij,jk->ik", [(12000, 12000)] * 2, "1GiB"),
    ("A 1.1 GiB matrix and a thin one", "ij,jk->ik", [(24000, 6000), (6000, 64)], "64MiB"),
    ("A chain of three 490 MiB matrices", "ij,jk,kl->il", [(8000, 8000)] * 3, "512MiB"),
]


def seconds(function, *arguments) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        function(*arguments)
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(name: str, equation: str, shapes: list, limit: str) -> list[str]:
    placed = [cupy.random.random(shape) for shape in shapes]
    operands = [each.get() for each in placed]
    streamed = einfold.compile(equation, *operands, backend="cuda", memory_limit=limit)
    result = einfold.einsum(equation, *placed)
    assert cupy.allclose(cupy.asarray(streamed(*operands)), result)
    transfer = seconds(lambda: ([to.set(x) for to, x in zip(placed, operands)], result.get()))
    arithmetic = seconds(einfold.einsum, equation, *placed)
    *pinned, out = (x.get(out=cupyx.empty_pinned(x.shape)) for x in (*placed, result))
    upload = seconds(lambda: [to.set(x) for to, x in zip(placed, pinned)])
    out.fill(0)
    totals = seconds(streamed, *operands), seconds(lambda: streamed(*pinned, out=out))
    assert cupy.allclose(cupy.asarray(out), result)
    chunks, floor = count_chunks(streamed.plan.to_dict()), max(upload, arithmetic)
    ratios = (f"{duration(total)}, {total / floor:.2f}" for total in totals)
    return [name, limit, f"{chunks:,}", *map(duration, (transfer, upload, arithmetic)), *ratios]


if __name__ == "__main__":
    heads = ["Case", "Limit", "Chunks", "Transfer", "Upload", "Arithmetic"]
    heads += ["Streamed, and over the floor", "The same from and to pinned arrays"]
    print(table(heads, [measure(*case) for case in CASES]))
