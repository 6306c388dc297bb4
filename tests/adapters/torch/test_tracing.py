"""The registered operation, under PyTorch's compiler, exporter and other tracers."""

import io
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import einfold
import einfold.integrations.torch
from tests.adapters.torch.conftest import tensors, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("equation", "shapes", "options"),
    [
        ("bi,oij,bj->ob", [(5, 3), (2, 3, 4), (5, 4)], ""),
        ("b[x+k],k->bx", [(2, 6), (3,)], "{'semiring': 'max-plus', 'order': 'F'}"),
    ],
)
def test_the_operation_passes_opcheck_and_gradcheck(device, equation, shapes, options):
    operation, operands = torch.ops.einfold.einsum.default, tensors(shapes, device, grad=True)
    torch.library.opcheck(operation, (equation, operands, options))

    def call(*given):
        return operation(equation, given, options)

    assert torch.autograd.gradcheck(call, operands, fast_mode=True)
    first, others = torch.stack([operands[0], -operands[0]], 1).detach(), operands[1:]
    got = torch.vmap(lambda x: call(x, *others), 1)(first)
    assert_close(got, torch.stack([call(x, *others) for x in first.unbind(1)]))
    slope = torch.func.grad(lambda x: call(x, *others).sum())(operands[0])
    assert_close(slope, torch.autograd.grad(call(*operands).sum(), operands[0])[0])


def test_the_operation_follows_autocasts_dtype(device):
    operands = tensors([(3, 4), (4, 5)], device, torch.float32)
    for low in (torch.float16, torch.bfloat16):
        with torch.autocast(device, low):
            assert torch.ops.einfold.einsum("ij,jk", operands).dtype == low


def test_every_kind_of_call_compiles_into_one_graph(device):
    operands = tensors([(4, 6), (6, 6), (3,)], device, grad=True)
    x, w, _ = operands
    layer = einfold.compile("ij,jk->ki", x, constants={1: w.detach()})

    def model(x, w, v):
        into = einfold.einsum("ij,jk", x.detach(), w.detach(), out=x.detach() * 3, alpha=2, beta=1)
        results = (
            einfold.einsum("bi,ij,bj->b", [x, w, x]),
            einfold.einsum(x, [10, ...], w, [..., 11], [11, 10], alpha=0.5),
            einfold.einsum("b(hd),d,->(hb)", x, v, 2.0),
            einfold.einsum("ii,bi->b", w, x),
            einfold.einsum("b[x+k],k->bx", x, v, semiring="log"),
            einfold.tensordot(einfold.transpose(x), x, 1),
            layer(x),
            into,
        )
        return torch.cat([result.flatten() for result in results])

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, operands), with_gradients(model, operands))


def test_a_call_that_no_graph_can_hold_only_breaks_it():
    x, w = tensors([(4, 6), (6, 6)])
    plan, program = einfold.plan("ij,jk", x, w), einfold.Program.trace(lambda a: a * 2, x)

    def model(x):
        return program(einfold.einsum("ij,jk", x, w, optimize=plan))

    assert_close(torch.compile(model, backend="eager")(x), 2 * x @ w)


def test_new_sizes_cause_no_recompilation(device):
    def model(q, k, v):
        attended = einfold.einsum("ld,sd,se->le", q, k, v)  # Its best order depends on the sizes.
        return einfold.einsum("l(hd),s(hd)->hls", attended, v, sizes={"h": 2})

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for length, width in ((3, 8), (40, 4), (7, 12)):
        operands = tensors([(length, width)] * 3, device, grad=True)
        assert_close(with_gradients(compiled, operands), with_gradients(model, operands))
    assert counter.frame_count == 1


def test_torch_func_and_autocast_work_inside_compiled_code(device):
    x, w = tensors([(5, 3), (3, 3)], device, torch.float32)

    def model(einsum, x):
        slopes = torch.vmap(torch.func.grad(lambda v: einsum("i,ij,j->", v, w, v)))(x)
        with torch.autocast(device, torch.bfloat16):
            return einsum("bi,ij->jb", slopes, w)

    compiled = torch.compile(partial(model, einfold.einsum), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), model(torch.einsum, x))


class Bilinear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(tensors([(2, 3, 3)])[0])

    def forward(self, x):
        return einfold.einsum("bi,oij,bj->bo", x, self.weight, x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_is_saved_loaded_and_trained_at_another_size(strict):
    model, (x, longer) = Bilinear(), tensors([(5, 3), (9, 3)])
    sizes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, (x,), dynamic_shapes=sizes, strict=strict)
    torch.export.save(exported, file := io.BytesIO())
    loaded, operands = torch.export.load(file).module(), [longer.requires_grad_()]
    assert_close(with_gradients(loaded, operands), with_gradients(model, operands))


def test_make_fx_records_the_work_and_not_its_result():
    a, b = tensors([(3, 3), (3, 3)])
    assert_close(make_fx(lambda x: einfold.einsum("ij,jk->ki", x, x))(a)(b), (b @ b).T)


def test_meta_tensors_give_shapes_gradients_and_errors():
    operands = tensors([(2, 3, 4), (4, 5), (5, 1)], "meta", torch.bfloat16, grad=True)
    result = einfold.einsum("...i,ij,jk->k...", *operands)
    assert (result.shape, result.dtype, result.is_meta) == ((1, 2, 3), torch.bfloat16, True)
    gradients = torch.autograd.grad(result.sum(), operands)
    assert [x.shape for x in gradients] == [x.shape for x in operands]
    with pytest.raises(einfold.ShapeError, match="label 'i'"):
        einfold.einsum("abi,ij->", operands[0], operands[2])


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_flops_are_counted_as_for_pytorchs_einsum(place):
    def flops(einsum):
        operands = tensors([(300, 400), (4, 400), (500, 4)], place, grad=True)
        with FlopCounterMode(display=False) as counter:
            result = einsum("bi,ri,or->ob", *operands)
            forward = counter.get_total_flops()
            result.sum().backward()
        return forward, counter.get_total_flops()

    assert flops(einfold.einsum) == flops(torch.einsum)


def test_a_class_that_dispatches_for_itself_gets_pytorchs_operations():
    a, b, w = tensors([(3, 4), (3, 4), (4, 4)])
    result = einfold.einsum("ij,jk,kl->li", TwoTensor(a, b), w, w)
    assert_close((result.a, result.b), ((a @ w @ w).T, (b @ w @ w).T))
    with pytest.raises(einfold.ArgumentError, match="TwoTensor on cpu has no memory"):
        einfold.einsum("ij,jk", TwoTensor(a, b), w, semiring="log")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_trains_inside_inductors_cuda_graphs():
    def model(x, w, v):
        mixed = einfold.einsum("ikc,jkc->ijc", x, x.sin())
        mixed = einfold.einsum("ijc,cr,rd->idj", mixed, w, w.T).tanh()
        return einfold.einsum("id[x+k],k->idx", mixed, v)

    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    operands = tensors([(40, 40, 24), (24, 5), (3,)], "cuda", grad=True)
    for step in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        given = [(x / (step + 9)).detach().requires_grad_() for x in operands]
        assert_close(with_gradients(compiled, given), with_gradients(model, given))
