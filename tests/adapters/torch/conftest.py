import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def tensors(shapes, device="cpu", dtype=torch.float64, grad=False):
    generator = torch.Generator().manual_seed(0)
    made = (torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes)
    return [tensor.to(device).requires_grad_(grad) for tensor in made]


def with_gradients(function, operands):
    """The result, and the gradients of a loss that weighs each of its elements differently."""
    result = function(*operands)
    (weights,) = tensors([result.shape], result.device, result.dtype)
    return result, *torch.autograd.grad(result, [x for x in operands if x.requires_grad], weights)
