"""Weights in float8, and those from `quantize`."""

import pickle
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from einfold import Program, einsum, jit, quantize
from tests.program.test_fusion import allocated_by

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_every_float8_is_read_as_its_value(dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    for x in (every, every.reshape(16, 16).T[:, :13]):
        for backend in ("cpu", "numpy"):
            got = einsum("...,->...", x, np.float32(1), backend=backend)
            assert_array_equal(got, x.astype("f4"), strict=True)
    w, v = (RNG.normal(size=shape).astype(dtype) for shape in ((9, 300), 300))
    exact = w.astype("f4") @ v.astype("f4")
    assert_array_equal(einsum("ij,j", w, v), exact.astype(dtype), strict=True)
    assert_allclose(einsum("ij,j", w, v, dtype="f4"), exact, 1e-5, strict=True)

    def function(x):
        return (w @ x.astype(dtype).astype("f4")).sum()

    x = v.astype("f4") * 1.01
    assert_allclose(Program.from_json(Program.trace(function, x).to_json())(x), function(x), 1e-5)
    assert_allclose(einfold.grad(function)(x), w.astype("f4").sum(0).astype(dtype).astype("f4"))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("shape", "dtype"), [((5, 64), "f4"), ((2, 3, 96), "f8"), ((75,), "f4")])
def test_each_weight_goes_to_the_nearest_level_of_its_group(bits, shape, dtype, on_device):
    w = (RNG.normal(size=shape) * np.arange(1, shape[-1] + 1) + 3).astype(dtype)
    w[..., :32] = -2
    got = on_device(lambda w: quantize(w, bits, 32).dequantize(), w)
    assert (got.shape, got.dtype) == (w.shape, w.dtype)
    for start in range(0, shape[-1], 32):
        group = w[..., start : start + 32]
        step = np.ptp(group, -1, keepdims=True) / (2**bits - 1)
        assert (abs(got[..., start : start + 32] - group) <= 0.501 * step).all()
    x = RNG.normal(size=shape[-1]).astype(dtype)
    product = on_device(lambda w, x: jit(lambda q, x: q @ x)(quantize(w, bits, 32), x), w, x)
    assert_allclose(product, got @ x, 1e-4)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_product_never_holds_the_whole_weights(bits):
    w, x = RNG.normal(size=(1024, 1024)).astype("f4"), RNG.normal(size=1024).astype("f4")
    q = quantize(w, bits)
    assert q.nbytes == w.nbytes * bits / 32 + w.size / 8
    for equation, other in (("ij,j->i", x), ("ji,j->i", x), ("ij,bj->bi", w[:5]), ("ij,ij", w)):
        got, allocated = allocated_by(partial(einsum, equation, q, other, memory_limit="1 MiB"))
        assert_allclose(got, np.einsum(equation, q.dequantize().astype(float), other), 1e-4, 1e-3)
        assert allocated < w.nbytes / 2


def test_quantized_weights_go_wherever_an_operand_does():
    q, x = quantize(RNG.normal(size=(6, 8)), 4, 4), RNG.normal(size=(3, 8))
    w = pickle.loads(pickle.dumps(q)).dequantize()
    want, out = x @ w.T, np.ones((3, 6))
    assert_allclose(einsum("oi,bi->bo", q, x, out=out, alpha=2, beta=1), 2 * want + 1)
    assert_allclose(einfold.tensordot(x, q, (1, 1)), want)
    assert_allclose(want @ q, want @ w)
    assert_allclose(einfold.vmap(lambda q, x: q @ x, (None, 0))(q, x), want)
    assert_allclose(einfold.grad(lambda x: einsum("oi,bi->", q, x))(x), [w.sum(0)] * 3)
    assert_allclose(
        Program.from_json(Program.trace(lambda x: q @ x, x[0]).to_json())(x[0]), want[0]
    )
    assert einfold.plan("oi,bi->bo", q, x).multiply_adds == 6 * 8 * 3
    assert quantize(np.ones((0, 5), "f2")).dequantize().dtype == "f2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(4), 3), "bits must be 8 or 4"),
        ((np.ones(4), 4, 3), "even for 4 bits"),
        ((np.ones(4, int),), "real floats"),
        ((1.0,), "an axis"),
        (([1, np.inf],), "finite"),
    ],
)
def test_what_cannot_be_quantized_is_named(arguments, message):
    with pytest.raises(einfold.EinfoldError, match=message):
        quantize(*arguments)
