from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import einfold
from tests.adapters.torch.conftest import tensors

# PyTorch's forward mode loads rules that use its own deprecated compiler.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.mark.parametrize("name", ["float32", "complex128", "float16", "bfloat16", "int64", "bool"])
def test_tensors_give_a_tensor_of_their_dtype_on_their_device(device, name):
    dtype = getattr(torch, name)
    a, b = (x.round().clamp(-2, 2) for x in tensors([(6, 5, 7), (7, 9)]))
    a, b = (a.abs(), b.abs()) if name == "bool" else (a, b)
    got = einfold.einsum("ijk,kl->lji", a.to(device, dtype), b.to(device, dtype))
    assert (got.dtype, got.device.type) == (dtype, device)
    assert torch.equal(got.cpu(), torch.einsum("ijk,kl->lji", a, b).to(dtype))


def test_any_view_is_an_operand(device):
    a, b = tensors([(8, 12), (12, 6)], device, torch.complex128)
    for left in (a.conj(), a.conj().imag, a[:1].expand(8, 12), a.T.contiguous().T, a[1::2], a[:0]):
        torch.testing.assert_close(einfold.einsum("ij,jk", left, b), left.to(b.dtype) @ b)
    torch.testing.assert_close(einfold.einsum("ij,ij,->", a, a, 2), 2 * (a * a).sum())


def test_split_axes_have_gradients_and_views(device):
    q, k = tensors([(2, 6), (3, 6)], device, grad=True)
    scores = partial(einfold.einsum, "s(hd),t(hd)->(hs)t", sizes={"h": 2})
    want = torch.einsum("shd,thd->hst", q.view(2, 2, 3), k.view(3, 2, 3)).reshape(4, 3)
    compiled = einfold.compile("s(hd),t(hd)->(hs)t", q, constants={1: k.detach()}, sizes={"h": 2})
    for got in (scores(q, k), scores(q.detach(), k.detach()), compiled(q)):
        torch.testing.assert_close(got, want)
    assert gradcheck(scores, (q, k)) and gradcheck(compiled, (q,))
    heads = einfold.einsum("s(hd)->hsd", q, sizes={"h": 2})
    assert heads._base is einfold.einsum("hsd->s(hd)", heads)._base is q
    assert torch.equal(heads, q.view(2, 2, 3).transpose(0, 1))
    assert einfold.einsum("s(hd)->sh", q.detach().int(), sizes={"h": 2}).dtype == torch.int64


def test_operands_are_not_copied():
    huge = torch.ones(1).expand(2**20, 2**20)
    assert einfold.einsum("ii->", huge) == 2**20


def test_a_transpose_or_diagonal_is_a_view_that_autograd_knows(device):
    (a,) = tensors([(3, 3, 4)], device, grad=True)
    for view in (einfold.einsum("iij->ji", a), einfold.transpose(a, (2, 0, 1))):
        assert view._base is a
    einfold.einsum("iij->ji", a).sum().backward()
    assert torch.equal(a.grad.cpu(), torch.eye(3).double()[..., None].expand(3, 3, 4))
    assert einfold.einsum("ijk->kji", a, backend="numpy").data_ptr() != a.data_ptr()


def test_out_is_written_in_place_and_autograd_notices(device):
    a, b, out = tensors([(3, 4), (4, 5), (3, 5)], device)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    assert einfold.einsum("ij,jk", a, b, out=out) is out
    torch.testing.assert_close(out, a @ b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(einfold.ArgumentError, match="cannot be differentiated"):
        einfold.einsum("ij,jk", a.requires_grad_(), b, out=out)


@pytest.mark.parametrize(
    ("equation", "shapes", "options"),
    [
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 2)], {}),
        ("...ii,j->...j", [(2, 3, 3), (2,)], {}),
        ("ij,ij->i", [(3, 1), (3, 2)], {}),
        ("[x+k-1],k->x", [(5,), (3,)], {"sizes": {"x": 5}}),
        ("ij,jk->ik", [(2, 3), (3, 2)], {"semiring": "log"}),
    ],
)
def test_first_and_second_derivatives_agree_with_differences(equation, shapes, options):
    def contract(*operands):
        return einfold.einsum(equation, *operands, **options)

    for dtype in (torch.float64, torch.complex128)[: 1 if "semiring" in options else 2]:
        operands = tensors(shapes, dtype=dtype, grad=True)
        assert gradcheck(contract, operands, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(contract, operands, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_are_pytorchs_own(device, dtype):
    def gradients(einsum, tensordot):
        given = tensors([(4, 6, 5), (5, 7), (7, 3)], device)
        x, w, v = (n.round().clamp(-1, 1).to(dtype).requires_grad_() for n in given)
        y = tensordot(einsum("bij,jk->bki", x, w), v.detach(), ([1], [0]))
        y += 1
        return torch.autograd.grad(y.sum(), [x, w])

    got, want = (
        gradients(einfold.einsum, einfold.tensordot),
        gradients(torch.einsum, torch.tensordot),
    )
    torch.testing.assert_close(got, want)


def test_arrays_numbers_and_other_dtypes_mix_with_tensors():
    a, b = tensors([(3, 4)], dtype=torch.float32, grad=True)[0], np.arange(4.0)
    result = einfold.einsum("ij,j,->", a, b, 3j)
    result.imag.backward()
    assert result.dtype == torch.complex128
    torch.testing.assert_close(a.grad, 3 * torch.arange(4.0).expand(3, 4))
    assert einfold.einsum("ij,ij", a, a, dtype=torch.float64).dtype == torch.float64


def test_an_operand_that_changed_after_the_call_is_refused_by_backward():
    a, b = tensors([(3,), (3,)])
    result = einfold.einsum("i,i", a.requires_grad_(), b)
    b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_compiled_contraction_takes_tensors_and_has_derivatives(device):
    x, w, v = tensors([(2, 3), (3, 4), (4, 5)], device)
    contraction = einfold.compile("ij,jk,kl->il", x.requires_grad_(), constants={1: w, 2: v})
    got, want = contraction(x), x @ w @ v
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad((y**2).sum(), x) for y in (got, want)))


def test_a_derivative_passes_constants_that_were_arrays():
    (x,) = tensors([(3,)], grad=True)
    einfold.compile("i,i", (3,), constants={0: np.arange(3.0)})(x).backward()
    assert x.grad.tolist() == [0, 1, 2]


def test_a_constant_that_requires_a_gradient_is_refused():
    (w,) = tensors([(3,)], grad=True)
    with pytest.raises(einfold.ArgumentError, match="operand 1 requires a gradient"):
        einfold.compile("i,i", (3,), constants={1: w})
    with pytest.raises(einfold.ArgumentError, match="requires a gradient"):
        einfold.Program.trace(lambda x: x * w, np.ones(3))


@pytest.mark.parametrize(
    "fill", [torch.tensor(200, dtype=torch.uint8), torch.tensor(True)], ids=str
)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i->", [(4,)]),
        ("ii->", [(4, 4)]),
        ("ii->i", [(4, 4)]),
        ("ij->i", [(4, 1)]),
        ("...i->i", [(4, 4)]),
        ("i,j->", [(4,), (4,)]),
        ("i,i->", [(4,), (1,)]),
        ("ij,i->i", [(4, 4), (4,)]),
        ("ij,i->i", [(4, 1), (4,)]),
        ("i,i->i", [(4,), (4,)]),
    ],
)
def test_a_sum_of_one_integer_operand_widens_as_in_pytorch(device, fill, equation, shapes):
    operands = [fill.expand(shape).to(device) for shape in shapes]
    want = torch.einsum(equation, *operands)
    torch.testing.assert_close(einfold.einsum(equation, *operands), want)
    constants = dict(list(enumerate(operands))[1:])
    compiled = einfold.compile(equation, operands[0], constants=constants)
    torch.testing.assert_close(compiled(operands[0]), want)


class Tagged(torch.Tensor):
    pass


def test_a_subclass_gives_its_own_class_and_a_parameter_a_plain_tensor():
    a, b = tensors([(3, 4), (4, 3)], grad=True)
    compiled = einfold.compile("ij,jk", a, b)
    for function in (
        partial(einfold.einsum, "ij,jk"),
        partial(einfold.tensordot, axes=1),
        compiled,
        einfold.Program.trace(lambda x, y: x @ y, a, b),
    ):
        result = function(a, b.as_subclass(Tagged))
        assert type(result) is Tagged
        (gradient,) = torch.autograd.grad(result.sum(), b)
        torch.testing.assert_close(gradient, a.sum(0)[:, None].expand(4, 3))
        assert type(function(a, torch.nn.Parameter(b))) is torch.Tensor
    assert type(einfold.transpose(a.as_subclass(Tagged))) is Tagged


def test_indexing_gives_tensors_with_derivatives(device):
    (a,) = tensors([(3, 4)], device, grad=True)
    taken = einfold.take(a, [2, 2, 0], axis=1)
    torch.testing.assert_close(taken, a[:, [2, 2, 0]])
    assert torch.autograd.grad(taken.sum(), a)[0].tolist() == [[1, 0, 2, 0]] * 3
    torch.testing.assert_close(einfold.stack([a, a]), torch.stack([a, a]))
    torch.testing.assert_close(einfold.split(a, 2, 1), list(a.split(2, 1)))


def test_a_transformed_function_has_derivatives_for_the_tensors_that_it_captures():
    def batch(w, x):
        def one(w, v):
            return np.tanh(einfold.einsum("ij,j->i", w, v))[::-1], v[0] > 0

        return einfold.vmap(one, (None, 0))(w, x)

    w, x = tensors([(2, 3), (4, 3)], grad=True)
    torch.testing.assert_close(batch(w, x), ((x @ w.T).tanh().flip(1), x[:, 0] > 0))
    assert gradcheck(lambda *both: batch(*both)[0], (w, x), check_forward_ad=True, fast_mode=True)
    torch.testing.assert_close(einfold.grad(lambda v: (v * v).sum())(x), 2 * x)


def test_an_array_that_changes_after_the_call_leaves_the_gradient_alone():
    (x,), weights = tensors([(3,)], grad=True), np.ones(3)
    result = einfold.einsum("i,i", x, weights)
    weights[:] = 5
    result.backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_the_tensors_may_come_in_one_list():
    a, b = tensors([(3, 4), (4, 5)], grad=True)
    torch.testing.assert_close(einfold.einsum("ij,jk", [a, b]), a @ b)
    assert torch.equal(einfold.einsum("...ij->...ji", (a,)), a.T)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_what_would_record_a_constant_is_refused():
    (a,) = tensors([(3, 3)])
    with pytest.raises(einfold.TraceError, match="constant"):
        torch.jit.trace(lambda x: einfold.einsum("ij,jk", x, a), a)
    program = einfold.Program.trace(lambda x: x @ x, a)
    with pytest.raises(einfold.TraceError, match="constant"):
        make_fx(lambda x: program(x))(a)


def test_torch_func_transforms_a_call():
    x, w = tensors([(5, 3), (3, 3)])

    def derivatives(einsum):
        def energy(v):
            return einsum("i,ij,j->", v, w, v) ** 2

        return torch.func.vmap(torch.func.grad(energy))(x), torch.func.hessian(energy)(x[0])

    torch.testing.assert_close(derivatives(einfold.einsum), derivatives(torch.einsum))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.eye(2, device="meta"), einfold.DeviceError, "one device"),
        (lambda: torch.eye(2).to(torch.float8_e4m3fn), einfold.DTypeError, "float8"),
        (lambda: torch.eye(3), einfold.ShapeError, "label 'j'"),
    ],
)
def test_a_tensor_that_cannot_be_an_operand_is_named(make, error, message):
    with pytest.raises(error, match=message):
        einfold.einsum("ij,jk", make(), torch.eye(2))


@pytest.mark.gpu
def test_work_is_on_pytorchs_stream_and_in_its_memory():
    a, slow = torch.zeros(512, 512, device="cuda"), torch.ones(8192, 8192, device="cuda")
    einfold.einsum("ij,jk", a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        slow @ slow  # On any other stream the contraction would overtake the next line.
        a += 1
        before = torch.cuda.memory_allocated()
        result = einfold.einsum("ij,jk", a, a)
        assert torch.cuda.memory_allocated() - before >= result.nbytes
        assert (result == 512).all()
    with pytest.raises(einfold.DeviceError, match="one device"):
        einfold.einsum("ij,jk", a, a.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["einsum", "contraction", "program"])
def test_a_result_obeys_record_stream(kind, dtype):
    a = torch.ones(64, 64, device="cuda", dtype=dtype)
    product = {
        "einsum": partial(einfold.einsum, "ij,jk"),
        "contraction": einfold.compile("ij,jk", a, a),
        "program": einfold.Program.trace(lambda x, y: x @ y, a, a),
    }[kind]
    side = torch.cuda.Stream()
    for _ in range(4):  # Later calls may take a quicker way than the first.
        result = product(a, a)
        address = result.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            late_copy = result.clone()
        result.record_stream(side)
        del result
        others = [torch.full_like(a, 7) for _ in range(8)]
        assert side.query() or address not in [x.data_ptr() for x in others]
        torch.cuda.synchronize()
        assert (late_copy == 64).all()


@pytest.mark.parametrize(
    "fill", [torch.tensor(200, dtype=torch.uint8), torch.tensor(True)], ids=str
)
def test_a_traced_sum_of_tensors_widens_as_a_direct_one_does(fill):
    def total(x):
        return einfold.einsum("i->", x)

    batch = fill.expand(2, 3, 4).clone()
    want = torch.einsum("abi->ab", batch)
    for got, expected in (
        (einfold.vmap(total)(batch[0]), want[0]),
        (einfold.vmap(einfold.vmap(total))(batch), want),
        (einfold.Program.trace(total, batch[0, 0])(batch[0, 0]), want[0, 0]),
    ):
        assert got.dtype == torch.int64
        assert torch.equal(got, expected)
    assert einfold.vmap(total)(batch[0].numpy()).dtype == batch.numpy().dtype
