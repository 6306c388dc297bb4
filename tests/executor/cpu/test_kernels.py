"""Every kernel, block edge and fused piece, on small arrays, by planning for other machines."""

import re

import numpy as np
import pytest

import einfold
from einfold.executor.cpu import backend
from einfold.executor.host import instruction_set
from einfold.planner.cpu.machine import AVX2, AVX512, GENERIC, KINDS, NEON
from tests.oracle import BFLOAT16, LAYOUTS, assert_same, expected, random_array, random_equation

# NEON's tile shapes are compiled for whatever this processor is.
RUNNABLE = [GENERIC, NEON, *{AVX512: [AVX2, AVX512], AVX2: [AVX2]}.get(instruction_set(), [])]
LENGTHS = [(2, 3, 4, 5, 7, 12, 20), (2, 3, 16, 17, 40, 64, 100, 257), (2, 3, 32, 700, 5000)]


def pretend(monkeypatch, isa, cache_bytes, workers):
    monkeypatch.setattr(backend, "instruction_set", lambda: isa)
    monkeypatch.setattr(backend, "cache_bytes", lambda: cache_bytes)
    monkeypatch.setattr(backend, "worker_count", lambda: workers)


@pytest.mark.parametrize(
    ("isa", "dtype"),
    # Narrow integers take long to build, and the first two sets handle them as AVX2 does.
    [
        *((isa, dtype) for isa in RUNNABLE for dtype in ("f4", "c16")),
        *((i, "i2") for i in RUNNABLE[2:]),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_small_caches_and_many_workers_change_no_answer(monkeypatch, isa, dtype):
    rng = np.random.default_rng(5)
    used = set()
    for number in range(330):
        pretend(monkeypatch, isa, int(rng.choice([2**12, 2**15])), int(rng.choice([1, 3, 5])))
        equation, shapes = random_equation(rng, (2, 3), LENGTHS[number % 3], most_terms=300_000)
        operands = [random_array(rng, shape, dtype, rng.choice(LAYOUTS[:6])) for shape in shapes]
        contraction = einfold.compile(equation, *operands, order=rng.choice(["K", "any", "F"]))
        assert_same(contraction(*operands), expected(equation, *operands), str(contraction.plan))
        used.update(re.findall(r"\w+", " ".join(step["kernel"] for step in contraction.plan.steps)))
    assert used >= {*KINDS, "left", "right", "result", "gather", "split", "fused"}


@pytest.mark.parametrize("isa", [GENERIC, RUNNABLE[-1]], ids=lambda isa: isa.name)
def test_every_kind_of_tile_scales_conjugates_and_converts(monkeypatch, isa):
    rng = np.random.default_rng(5)
    used = set()
    for number in range(200):
        pretend(monkeypatch, isa, int(rng.choice([2**12, 2**15])), int(rng.choice([1, 3, 5])))
        equation, shapes = random_equation(rng, (2, 3), LENGTHS[number % 3], most_terms=300_000)
        operands = [
            random_array(
                rng, shape, rng.choice(["c16", "c16", "c8", "f4"]), rng.choice(LAYOUTS[:6])
            )
            for shape in shapes
        ]
        conjugate = [at for at in range(len(operands)) if rng.random() < 0.5]
        given = [x.conj() if at in conjugate else x for at, x in enumerate(operands)]
        product = expected(equation, *(x.astype("c16") for x in given))
        out = random_array(rng, product.shape, "c16", rng.choice(LAYOUTS[:5]))
        beta = [0, 1, 1 + 2j, -1][number % 4]
        want = (2 - 1j) * product + beta * out
        if beta == 0:
            out[...] = np.nan
        contraction = einfold.compile(equation, *operands, dtype="c16", conjugate=conjugate)
        contraction(*operands, out=out, alpha=2 - 1j, beta=beta)
        assert_same(out, np.asarray(want), str(contraction.plan))
        used.update(re.findall(r"\w+", " ".join(step["kernel"] for step in contraction.plan.steps)))
    assert used >= {*KINDS, "split", "fused"}


@pytest.mark.parametrize("semiring", ["min-plus", "log"])
def test_other_semirings_run_in_every_kind_of_tile(monkeypatch, semiring):
    rng = np.random.default_rng(5)
    used = set()
    for number in range(90):
        pretend(monkeypatch, RUNNABLE[-2], 2**12, 3)
        equation, shapes = random_equation(rng, (2, 3), LENGTHS[number % 3], most_terms=100_000)
        operands = [random_array(rng, shape, "f4", rng.choice(LAYOUTS[:6])) for shape in shapes]
        contraction = einfold.compile(equation, *operands, semiring=semiring)
        want = einfold.einsum(equation, *operands, semiring=semiring, backend="numpy")
        np.testing.assert_allclose(contraction(*operands), want, 1e-5, 1e-5, err_msg=equation)
        used.update(re.findall(r"\w+", " ".join(step["kernel"] for step in contraction.plan.steps)))
    assert used >= {*KINDS, "split"}


@pytest.mark.parametrize("dtype", ["f8", "f4", "c8", "i1", "?"])
def test_vectors_never_touch_memory_beyond_out(dtype):
    rng = np.random.default_rng(6)
    for _ in range(60):
        equation, shapes = random_equation(rng, (2, 2), LENGTHS[1], most_terms=100_000)
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        want = expected(equation, *operands)
        inner = (*[slice(1, -1)] * want.ndim, ...)
        padded, wanted = (np.ones([n + 2 for n in want.shape], dtype) for _ in range(2))
        wanted[inner] = want
        einfold.einsum(equation, *operands, out=padded[inner], backend="cpu")
        assert_same(padded, wanted, equation)


def test_any_byte_but_zero_is_true():
    a, b = (np.full((40, 40), byte, np.uint8).view(bool) for byte in (2, 4))
    assert (einfold.einsum("ij,jk", a, b).view(np.uint8) == 1).all()


def test_a_huge_result_is_streamed_and_its_memory_recycled_safely():
    a, b = np.arange(3000.0), np.arange(2048.0)
    contraction = einfold.compile("i,j->ij", a, b)
    kept = contraction(a, b)
    for scale in (2, 3, 4):
        assert np.array_equal(contraction(a * scale, b), np.outer(a * scale, b))
    assert np.array_equal(kept, np.outer(a, b))
    assert kept.flags.owndata


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
@pytest.mark.parametrize("isa", [isa for isa in RUNNABLE if isa != NEON], ids=lambda isa: isa.name)
def test_half_precision_is_rounded_as_numpy_rounds_it(monkeypatch, isa, dtype):
    pretend(monkeypatch, isa, 2**20, 2)
    every_value = np.arange(2**16, dtype=np.uint16).view(dtype)
    others = np.random.default_rng(8).permutation(every_value)
    with np.errstate(all="ignore"):
        want = (every_value.astype("f4") * others.astype("f4")).astype(dtype).astype("f4")
        got = einfold.compile("i,i->i", every_value, others)(every_value, others)
        np.testing.assert_array_equal(got.astype("f4"), want)


@pytest.mark.parametrize("shape", [(300, 211), (40, 5000)])
def test_a_summed_label_can_be_left_for_a_second_pass(shape):
    rng = np.random.default_rng(9)
    a, b = random_array(rng, shape), random_array(rng, shape[::-1])
    assert einfold.einsum("ij,ji->", a, b) == (a * b.T).sum()
