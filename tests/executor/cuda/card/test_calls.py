"""What a call checks of its operands each time, however quick its path."""

import numpy as np
import pytest

import einfold
from tests.executor.cuda.networks import chain
from tests.oracle import assert_same, random_array

pytestmark = pytest.mark.gpu


def test_one_contraction_takes_aligned_and_unaligned_operands_by_turns(cupy):
    flat = random_array(np.random.default_rng(0), (256 * 256 + 4,), "f4")
    held = cupy.asarray(flat)
    square = einfold.compile("ij,jk->ik", (256, 256), (256, 256), dtypes="f4", backend="cuda")
    for start in (0, 1, 4, 3, 0):
        a, b = (array[start : start + 256 * 256].reshape(256, 256) for array in (flat, held))
        assert_same(square(b, b).get(), a @ a)


@pytest.mark.parametrize(("length", "side"), [(3, 48), (24, 48), (24, 3), (600, 2), (7, 1024)])
def test_each_call_reads_its_operands_and_returns_a_fresh_result(cupy, length, side):
    rng = np.random.default_rng(length)
    calls = [chain(rng, length, side) for _ in range(4)]
    held = [list(map(cupy.asarray, matrices)) for _, matrices in calls]
    results = [einfold.einsum(calls[0][0], *operands) for operands in held]
    held[3][0] *= 2
    doubled = einfold.einsum(calls[0][0], *held[3])
    for (_, matrices), result in zip(calls, results):
        want = matrices[0]
        for matrix in matrices[1:]:
            want = want @ matrix
        assert_same(result.get(), want)
    assert_same(doubled.get(), 2 * want)


@pytest.mark.parametrize("length", [2, 4, 16])
def test_a_contraction_that_has_run_still_checks_every_operand(cupy, length):
    equation, matrices = chain(np.random.default_rng(0), length, 4)
    first, *rest = map(cupy.asarray, matrices)
    contraction = einfold.compile(equation, first, *rest)
    for operand in (first, first, first.T, first):
        want = np.linalg.multi_dot([operand.get(), *matrices[1:]])
        assert_same(contraction(operand, *rest).get(), want)
    with pytest.raises(einfold.DTypeError):
        contraction(first.astype("i8"), *rest)
    with pytest.raises(einfold.DeviceError):
        contraction(first.get(), *rest)
    first.shape = (2, 8)
    with pytest.raises(einfold.ShapeError):
        contraction(first, *rest)


def test_host_scalars_constants_and_out_mix_with_cupy_operands(cupy):
    rng = np.random.default_rng(0)
    a, b, c = (random_array(rng, (40, 40)) for _ in range(3))
    held = cupy.asarray(a)
    for scalar in (2.0, np.float64(3), np.array(4.0)):
        assert_same(einfold.einsum("ij,->ji", held, scalar).get(), a.T * scalar)
    fixed = einfold.compile(
        "ij,jk,kl->il", held, constants={1: cupy.asarray(b), 2: cupy.asarray(c)}
    )
    for _ in range(2):
        assert_same(fixed(held).get(), a @ b @ c)
    out = cupy.zeros((40, 80))[:, ::-2]
    assert einfold.einsum("ij,jk->ik", held, held, out=out) is out
    assert_same(out.get(), a @ a)
    einfold.einsum("ij,jk->ik", held, held, out=held)
    assert_same(held.get(), a @ a)


@pytest.mark.parametrize("length", [2, 4, 16])
def test_repeated_calls_with_out_notice_when_it_overlaps_an_operand(cupy, length):
    equation, matrices = chain(np.random.default_rng(0), length, 256)
    first, *rest = map(cupy.asarray, matrices)
    contraction, want = einfold.compile(equation, first, *rest), np.linalg.multi_dot(matrices)
    for start in (0, 512, 0, 1, 256, 511, 512):
        memory = cupy.zeros((768, 256))
        memory[256:512] = first
        out = memory[start : start + 256]
        assert contraction(memory[256:512], *rest, out=out) is out
        assert_same(out.get(), want)


def test_operands_on_the_host_and_the_gpu_are_refused(cupy):
    with pytest.raises(
        einfold.DeviceError, match="operand 0 is on GPU 0 and operand 1 is on the host"
    ):
        einfold.einsum("i,i->", cupy.ones(3), np.ones(3))
