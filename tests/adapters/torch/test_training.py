"""Gradients, autocast, memory and PyTorch's modes, against `torch.einsum`."""

import gc
import subprocess
import sys
import weakref
from functools import partial
from textwrap import dedent

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import einfold
from einfold.adapters.torch import matmuls, steps
from einfold.planner.backward import Costs
from tests.adapters.torch.conftest import tensors, with_gradients
from tests.oracle import random_equation

LORA = "bsi,ri,or->bso", [(2, 24, 32), (16, 32), (48, 16)]
TRAIN = "bijk,iar,rjcs,skd->bacd", [(5, 3, 4, 2), (3, 2, 3), (3, 4, 2, 4), (4, 2, 3)]


@pytest.fixture(params=["stored", "computed again", "left to PyTorch"])
def choice(request, monkeypatch):
    """Small tensors take each of the ways that large ones can."""
    costs = Costs(0, 0, 0) if request.param == "stored" else Costs(0, 0, np.inf)
    monkeypatch.setattr(steps, "_CPU_COSTS", costs)
    monkeypatch.setattr(steps, "_GPU_COSTS", costs)
    monkeypatch.setattr(matmuls, "suits_pytorch", lambda *_: request.param == "left to PyTorch")
    einfold.release_memory()
    yield
    einfold.release_memory()


def test_random_equations_have_pytorchs_gradients_to_the_second_order(device, choice):
    rng = np.random.default_rng(0)

    def derivatives(einsum, equation, operands):
        result, *first = with_gradients(partial(einsum, equation), operands)
        varying = [x for x in operands if x.requires_grad]
        loss = einsum(equation, *operands).abs().square().sum()
        again = torch.autograd.grad(loss, varying, create_graph=True)
        second = torch.autograd.grad(sum(x.abs().square().sum() for x in again), varying)
        return result, first, second

    for number in range(20):
        equation, shapes = random_equation(rng, (1, 5), (1, 2, 3))
        dtype = torch.complex128 if number % 4 == 0 else torch.float64
        operands = [
            x.permute(order).contiguous().permute(np.argsort(order).tolist())
            for x in tensors(shapes, device, dtype)
            for order in [rng.permutation(x.ndim).tolist()]
        ]
        for at, x in enumerate(operands):
            x.requires_grad_(at == number % len(operands) or rng.random() < 0.6)
        got, want = (derivatives(f, equation, operands) for f in (einfold.einsum, torch.einsum))
        assert_close(got, want, msg=lambda text, equation=equation: f"{equation}: {text}")
        assert got[0].is_contiguous() or len(operands) == 1


def test_derivatives_can_be_batched_in_pytorchs_older_way(device):
    equation, shapes = TRAIN
    operands = tuple(tensors(shapes, device))
    for function in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        got, want = (
            function(lambda *x, f=f: f(equation, *x).square().sum(), operands, vectorize=True)
            for f in (einfold.einsum, torch.einsum)
        )
        assert_close(got, want)


def test_a_long_chain_has_gradients(device):
    labels = "abcdefghijklmnop"
    equation = ",".join(map("".join, zip(labels, labels[1:]))) + "->ap"  # noqa: RUF007
    operands = tensors([(3, 3)] * 15, device, grad=True)
    want = with_gradients(partial(torch.einsum, equation), operands)
    for options in ({}, {"optimize": False}):
        assert_close(with_gradients(partial(einfold.einsum, equation, **options), operands), want)


def test_a_result_can_be_written_to_and_its_graph_used_twice(device, choice):
    equation, shapes = LORA
    operands = tensors(shapes, device, grad=True)
    want = torch.autograd.grad(torch.einsum(equation, *operands).relu().sum(), operands)
    loss = einfold.einsum(equation, *operands).relu_().sum()
    assert_close(torch.autograd.grad(loss, operands, retain_graph=True), want)
    assert_close(torch.autograd.grad(loss, operands), want)
    layer = checkpoint(einfold.einsum, equation, *operands, use_reentrant=False)
    assert_close(torch.autograd.grad(layer.relu().sum(), operands), want)


def saved_elements(einsum, equation, operands):
    counts = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: counts.append(x.numel()), lambda x: x):
        einsum(equation, *operands)
    return sum(counts)


def test_a_costly_intermediate_is_kept_and_a_cheap_large_one_is_not():
    costly = tensors([(600, 600), (4, 600), (600, 4)], grad=True)
    given = sum(x.numel() for x in costly)
    assert saved_elements(einfold.einsum, "bi,ri,or->bo", costly) == given + 600 * 4
    cheap = tensors([(300,), (300,), (300, 300, 2)], grad=True)
    assert saved_elements(einfold.einsum, "a,c,acd->acd", cheap) <= sum(x.numel() for x in cheap)


def test_an_operand_is_not_saved_for_its_own_gradient(device):
    x, frozen = tensors([(50, 3, 4), (4, 3)], device)
    assert saved_elements(einfold.einsum, "bij,ji->bi", [x.requires_grad_(), frozen]) == 12


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        LORA,
        TRAIN,
        ("i,j->ij", [(3,), (4,)]),
        ("ij->i", [(3, 4)]),
        ("ij->ji", [(3, 4)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("ij,jk,i->ik", [(3, 40), (40, 2), (3,)]),
        ("ij,jk,i->ik", [(3, 2), (2, 40), (3,)]),
    ],
)
def test_autocast_gives_pytorchs_dtypes(device, low, equation, shapes):
    for dtypes in ([torch.float32] * 4, [low, *[torch.float32] * 3], [torch.float64] * 4):
        given = [x.round().clamp(-1, 1) for x in tensors(shapes, device)]
        operands = [x.to(dtype).requires_grad_() for x, dtype in zip(given, dtypes)]
        with torch.autocast(device, low):
            got, want = (f(equation, *operands) for f in (einfold.einsum, torch.einsum))
        assert_close(got, want)
        found, wanted = (torch.autograd.grad(y.sum(), operands) for y in (got, want))
        assert_close(found, wanted, rtol=0.02, atol=0.5)


def test_autocast_reaches_contractions_and_alpha_but_not_a_given_dtype(device):
    x, w = tensors([(3, 4), (4, 5)], device, torch.float32)
    layer = einfold.compile("ij,jk", x, constants={1: w})
    with torch.autocast(device, torch.bfloat16):
        want = x @ w
        for got in (layer(x), layer(x.bfloat16()), einfold.einsum("ij,jk", x, w, alpha=2.0) / 2):
            assert_close(got, want)
        for options in ({"dtype": torch.float32}, {"semiring": "log"}):
            assert einfold.einsum("ij,jk", x, w, **options).dtype == torch.float32


@pytest.mark.parametrize("name", ["bfloat16", "float32", "complex64", "uint8"])
@pytest.mark.parametrize("number", [True, 3, 0.5, 2j])
def test_a_python_number_is_promoted_as_in_pytorch(device, name, number):
    x = torch.ones(3, dtype=getattr(torch, name), device=device)
    assert_close(einfold.einsum("i,->i", x, number), x * number)
    assert_close(einfold.compile("i,->i", x, number)(x, number), x * number)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64], ids=str)
def test_an_integer_mask_does_not_widen_a_tensor(device, dtype):
    (x,), mask = tensors([(2, 3, 4)], device, dtype, True), torch.tensor([[1, 0, 2]] * 2).to(device)
    equation = "bsd,bs->bsd"
    want = with_gradients(partial(torch.einsum, equation), (x, mask))
    for function in (
        partial(einfold.einsum, equation),
        lambda *both: einfold.einsum(equation, *both, alpha=2.0) / 2,
        lambda *both: einfold.einsum("bsd,bs,->bsd", *both, 1.0),
        einfold.compile(equation, x, mask),
        einfold.vmap(partial(einfold.einsum, "sd,s->sd")),
    ):
        assert_close(with_gradients(function, (x, mask)), want)
        assert_close(function(x.detach(), mask), want[0])


def test_the_two_half_dtypes_meet_in_float32():
    a, b = torch.ones(3, dtype=torch.float16), torch.full((3,), 1e10, dtype=torch.bfloat16)
    assert_close(einfold.einsum("i,i->i", a, b), a * b)
    assert_close(einfold.compile("i,i->i", a, constants={1: b})(a), a * b)


def test_a_number_that_does_not_fit_is_refused():
    with pytest.raises(einfold.DTypeError, match=r"operand 1 is 300, which torch\.uint8"):
        einfold.einsum("i,->i", torch.ones(3, dtype=torch.uint8), 300)


def test_running_out_of_memory_is_both_libraries_error(device):
    x = torch.ones(1, device=device).expand(2**23)
    words = "CUDA out of memory." if device == "cuda" else "DefaultCPUAllocator: can't allocate"
    for call in (
        partial(einfold.einsum, "i,j->ij", x, x),
        partial(einfold.einsum, "i,j->ij", x, x, order="any"),
        partial(einfold.einsum, "i,j->ij", x, x.clone().requires_grad_(), alpha=2),
    ):
        with pytest.raises(torch.OutOfMemoryError, match=words) as caught:
            call()
        assert isinstance(caught.value, einfold.OutOfMemoryError)
    assert einfold.einsum("i,i", x, x) == 2**23


def test_operands_and_results_stay_resizable(device):
    a, b, out = tensors([(3, 4), (4, 5), (3, 5)], device)
    result = einfold.einsum("ij,jk->k", a, b)
    einfold.einsum("ij,jk", a, b, out=out)
    einfold.compile("ij,jk", a, constants={1: b})(a)
    einfold.Program.trace(lambda x, y: x @ y, a, b)(a, b)
    for tensor in (result, out, a):
        tensor.untyped_storage().resize_(0)  # As FSDP does between uses of a weight.
    with pytest.raises(einfold.ArgumentError, match="freed"):
        einfold.einsum("ij,jk->k", a, b)
    assert b.resize_(100).shape == (100,)


def test_inference_modes_rules_hold(device):
    x, w = tensors([(3, 4), (4, 5)], device)
    layer = einfold.compile("ij,jk", x, constants={1: w})
    with torch.inference_mode():
        made = einfold.einsum("ij,jk", x, w.requires_grad_())
        assert made.is_inference() and not made.requires_grad
        einfold.einsum("ij,jk", x, w, out=made)
        with torch.autocast(device):
            layer(x)
    with pytest.raises(RuntimeError, match="inference"):
        einfold.einsum("ij,jk", x, w.detach(), out=made)
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        einfold.einsum("ik,jk", made, w)
    assert_close(torch.autograd.grad(layer(x.requires_grad_()).sum(), x)[0][0], w.sum(1))


def test_a_cycle_of_many_shapes_is_planned_only_once(monkeypatch):
    def cycle():
        for length in range(2, 102):
            x = torch.ones(length, 3, requires_grad=True)
            einfold.einsum("bi,ij,bj->b", x, w, x).sum().backward()

    w, planned, plan = torch.ones(3, 3, requires_grad=True), [], steps.plan_backward
    monkeypatch.setattr(steps, "plan_backward", lambda *given: planned.append(1) or plan(*given))
    cycle()
    cycle()
    assert len(planned) == 100


def test_no_cache_keeps_a_tensor_or_a_dropped_contraction_alive(device):
    x, w = tensors([(3, 4), (4, 5)], device, grad=True)
    layer = einfold.compile("ij,jk", x, constants={1: w.detach()})
    gc.disable()
    try:
        for result in (layer(x.detach()), layer(x), einfold.einsum("ij,jk->ki", x, w)):
            assert result.numel() == 15
        references = list(map(weakref.ref, (x, w, result, layer._compiled)))
        del x, w, result, layer
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_triangle_update_of_uneven_sizes_has_pytorchs_gradients(dtype):
    given = [x.round().clamp(-1, 1) for x in tensors([(2, 150, 131, 72)] * 2, "cuda", dtype)]
    operands = [x.requires_grad_() for x in given]

    def gradients(einsum):
        result = einsum("bikc,bjkc->bijc", *operands)
        return result, torch.autograd.grad(result, operands, result.detach().sign())

    want = gradients(torch.einsum)
    for _ in range(3):
        assert_close(gradients(einfold.einsum), want)


@pytest.mark.gpu
def test_the_tf32_setting_holds():
    a, b = tensors([(8, 256, 256)] * 2, "cuda", torch.float32)
    errors = []
    for equation in ("bij,bjk->bik", "bij,bjk->ibk"):
        exact = torch.einsum(equation, a.double(), b.double())
        for setting in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(setting)
            for options in ({}, {"precision": "highest"}):
                found = [einfold.einsum(equation, a, b, **options) for _ in range(2)]
                errors.append(float((found[1] - exact).norm() / exact.norm()))
    is_rounded = [error > 1e-5 for error in errors]
    assert is_rounded[:6] == [False, False, True, False, False, False]
    assert not any(is_rounded[6:8] + is_rounded[9:])


@pytest.mark.gpu
def test_autocast_casts_a_weight_once():
    x, w = tensors([(4, 1024), (1024, 1024)], "cuda", torch.float32, grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        x = einfold.einsum("bi,ij->bj", x, w)
        before = torch.cuda.memory_allocated()
        for _ in range(8):
            x = einfold.einsum("bi,ij->bj", x, w)
        assert torch.cuda.memory_allocated() - before < w.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 4, 14])
def test_a_recurring_call_stays_right_on_a_side_stream_and_in_a_graph(count, monkeypatch):
    monkeypatch.setattr("einfold.adapters.torch.launches._RECURRING_MICROSECONDS", 20)
    labels = "abcdefghijklmnop"[: count + 1]
    equation = ",".join(f"z{a}{b}" for a, b in zip(labels, labels[1:])) + f"->az{labels[-1]}"  # noqa: RUF007
    operands = tensors([(9, 40, 40)] * count, "cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(12):
            operands = [x.roll(1, 0) for x in operands]
            assert_close(einfold.einsum(equation, *operands), torch.einsum(equation, *operands))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = einfold.einsum(equation, *operands)
    operands[0].neg_()
    graph.replay()
    assert_close(result, torch.einsum(equation, *operands))


def test_large_calls_run_on_pytorchs_threads_and_still_do_in_a_forked_child():
    script = """
        import os, signal, torch, einfold
        a = torch.ones(8, 200, 200).exp().log().round()
        einfold.einsum("i,i", a[0, 0], a[0, 0])
        for thread in __import__("threading").enumerate()[1:]:
            thread.join()
        threads = set(os.listdir("/proc/self/task"))
        assert (einfold.einsum("bij,bjk->ikb", a, a) == 200).all()
        assert set(os.listdir("/proc/self/task")) <= threads
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int((einfold.einsum("bij,bjk->ikb", a, a).numpy() != 200).any()))
        assert os.waitpid(child, 0)[1] == 0
    """
    subprocess.run([sys.executable, "-W", "ignore", "-c", dedent(script)], check=True)
