"""Chains of small matrices on a large tensor, fused into one kernel, on the emulator."""

import numpy as np
import pytest

import einfold
from einfold.executor.cuda import runner
from einfold.planner.cuda import fused, fusion, merging
from einfold.planner.cuda.cost import H100
from einfold.planner.cuda.general import Choice
from einfold.planner.passes import rescaling
from tests.api.test_scaled import value
from tests.executor.cuda.networks import in_turn, random_gates
from tests.executor.cuda.test_kernels import has_run
from tests.executor.test_semirings import random_operand, whole_product_reduced
from tests.oracle import BFLOAT16, LAYOUTS, assert_same, random_array

SLOW = Choice(1e9, None, 1)


@pytest.fixture(autouse=True)
def fuse_whatever_can_be(emulated, general, monkeypatch):
    emulated._device.gpu = H100._replace(multiprocessors=1)  # Each block then takes many tiles.
    monkeypatch.setattr(fused, "_LEAST_BYTES", 0)
    monkeypatch.setattr(fusion, "specialise", lambda kernel, *_: kernel._replace(choice=SLOW))
    monkeypatch.setattr(runner, "_RECURRING_MICROSECONDS", 0)
    monkeypatch.setattr(merging, "_MOST_TERMS", 0)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", BFLOAT16, "i1", "?"], ids=str)
def test_a_chain_of_gates_gives_numpys_answer(emulated, dtype):
    rng = np.random.default_rng(np.dtype(dtype).num)
    equation, shapes = random_gates(rng, steps := int(rng.integers(2, 5)))
    operands = [random_array(rng, shape, dtype, rng.choice(LAYOUTS[:5])) for shape in shapes]
    wide = "f4" if dtype in ("f2", BFLOAT16) else dtype
    want = np.einsum(equation, *(each.astype(wide) for each in operands), optimize=True)
    contraction = einfold.compile(equation, *operands, optimize=in_turn(steps))
    for _ in range(3):  # Operands off a vector's boundary get their kernel once they recur.
        assert_same(contraction(*operands), want.astype(dtype), equation)
        emulated.finish_compiling()
    assert has_run(emulated, "fused.cu")


@pytest.mark.parametrize(
    ("dtype", "shape"), [("f4", (68, 3, 72)), ("i8", (131, 5, 67)), ("c16", (9, 2, 301))]
)
def test_a_copy_transposes_through_shared_memory(emulated, force, dtype, shape):
    force("fused.cu", 0)
    emulated._device.gpu = H100._replace(multiprocessors=1, cache_bytes=1000)
    a = random_array(np.random.default_rng(0), shape, dtype)
    for _ in range(3):
        assert_same(einfold.einsum("abc->cba", a, order="C", alpha=2), 2 * a.T)
        emulated.finish_compiling()
    assert has_run(emulated, "fused.cu")


def test_a_chain_converts_conjugates_and_accumulates(emulated):
    rng = np.random.default_rng(0)
    equation, shapes = random_gates(rng, 3)
    operands = [random_array(rng, *form) for form in zip(shapes, ("f4", "c8", "f4", "c8"))]
    want = np.einsum(equation, operands[0], operands[1].conj(), *operands[2:], optimize=True)
    contraction = einfold.compile(equation, *operands, optimize=in_turn(3), conjugate=[1])
    for _ in range(3):  # The third call has recurred.
        out = np.ones_like(want, order="F")
        assert_same(contraction(*operands, out=out, alpha=2j, beta=3), 2j * want + 3, equation)
        emulated.finish_compiling()
    assert has_run(emulated, "fused.cu")


def test_a_chain_follows_the_semiring_and_keeps_a_nan_to_its_own_rows(emulated):
    rng = np.random.default_rng(0)
    a, b, c = (random_operand(rng, s, "max-plus", "f4").copy() for s in ((201, 5), (5, 7), (7, 3)))
    a[-1, -1] = np.nan
    want = ((a[:, :, None] + b).max(1)[:, :, None] + c).max(1)
    options = {"optimize": in_turn(2), "semiring": "max-plus"}
    np.testing.assert_array_equal(einfold.compile("ij,jk,kl", a, b, c, **options)(a, b, c), want)
    assert has_run(emulated, "fused.cu")


def test_a_chain_of_log_sums_may_end_in_a_step_that_sums_nothing(emulated):
    rng = np.random.default_rng(0)
    operands = [rng.random(shape) for shape in ((201, 5), (5, 7), (3,))]
    got = einfold.compile("ij,jk,l->ikl", *operands, optimize=in_turn(2), semiring="log")(*operands)
    np.testing.assert_allclose(got, whole_product_reduced("ij,jk,l->ikl", operands, "log"))
    assert has_run(emulated, "fused.cu")


def test_a_chain_ends_where_a_tensor_is_rescaled(emulated, monkeypatch):
    monkeypatch.setattr(rescaling, "_SHARE_OF_RANGE", 0.09)  # It is cut every few steps.
    rng = np.random.default_rng(0)
    equation, shapes = random_gates(rng, 7)
    operands = [rng.random(shape, "f4") for shape in shapes]
    want = np.einsum(equation, *operands, optimize=True)
    for _ in range(4):
        huge = (np.ldexp(each, 100) for each in operands)
        got = einfold.scaled_einsum(equation, *huge, optimize=in_turn(7))
        np.testing.assert_allclose(value(*got, 800), want, 1e-5)
        emulated.finish_compiling()
    assert has_run(emulated, "fused.cu") and len(emulated.launch_lists) == 1
