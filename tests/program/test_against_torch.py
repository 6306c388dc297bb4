"""First and second derivatives against PyTorch's, whose convention complex ones follow."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold
from tests.oracle import random_equation
from tests.program.cases import complexes, positive, real

torch = pytest.importorskip("torch")

AT = np.array([[2, 0, 2], [1, 1, 0]])
OURS = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "where")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "amax", "amin", "clip")},
    **{name: getattr(einfold, name) for name in ("einsum", "concatenate", "stack")},
    detach=einfold.stop_gradient,
    pad=lambda x: np.pad(x, [(0, 0), (1, 2)]),
    gather=lambda x: einfold.take_along_axis(x, AT, 1),
    scatter=lambda x, values: einfold.scatter_add(x, AT, values, 1),
    put=lambda x, values: einfold.put_along_axis(x, AT[:, :1], values, 1),
    convolve=lambda x, w: einfold.einsum("c[2*x+k-1],ock->ox", x, w, sizes={"x": 4}),
    deconvolve=lambda x, w: einfold.einsum("cx,cok->o[2*x+k]", x, w),
    log_product=lambda a, b: einfold.einsum("ij,jk", a, b, semiring="log"),
    max_product=lambda a, b: einfold.einsum("ij,jk", a, b, semiring="max-times"),
)


class Theirs:
    def __getattr__(self, name):
        return getattr(torch, name)

    def einsum(self, equation, *operands):
        is_complex = any(x.is_complex() for x in operands)
        return torch.einsum(equation, *(x + 0j if is_complex else x for x in operands))

    def pad(self, x):
        return torch.nn.functional.pad(x, (1, 2))

    def gather(self, x):
        return x.gather(1, torch.tensor(AT))

    def scatter(self, x, values):
        return x.scatter_add(1, torch.tensor(AT), values)

    def put(self, x, values):
        return x.scatter(1, torch.tensor(AT[:, :1]), values)

    def convolve(self, x, w):
        return torch.conv1d(x, w, stride=2, padding=1)

    def deconvolve(self, x, w):
        return torch.conv_transpose1d(x, w, stride=2)

    def log_product(self, a, b):
        return (a[:, :, None] + b).logsumexp(1)

    def max_product(self, a, b):
        return (a[:, :, None] * b).amax(1)


def smooth(m, x, y):
    return m.exp(m.sin(x) * y) / m.sqrt(y) - m.log(y) * m.tanh(m.cos(x)) + y**x + (-x) ** 3


def kinked(m, x, y):
    ties = m.stack([x, x, y])
    return (
        m.amax(ties, 0) * m.amin(ties, 0)
        + m.maximum(x, x) * m.minimum(x, y)
        + m.clip(x, -0.5, 0.5) * (x % y)
    )


def moving(m, x, y):
    joined = m.concatenate([m.pad(x)[:, ::2], m.gather(y)], 1).reshape(3, 4).T
    return joined[1:, None].sum(0) * m.put(m.scatter(x, y), m.detach(x)[:, 1:2] * y[:, :1])


FUNCTIONS = {
    "smooth": (smooth, real(2, 3), positive(3)),
    "smooth and complex": (smooth, complexes(2, 3), complexes(3)),
    "kinked": (kinked, real(2, 3), positive(2, 3)),
    "parts": (
        lambda m, z, x: m.where(x > 0, z.conj() * x, abs(z) * z.imag + z.real * 1j),
        complexes(4),
        real(4),
    ),
    "moving": (moving, complexes(2, 3), complexes(2, 3)),
    "convolution": (lambda m, x, w: m.convolve(x, w), complexes(2, 7), complexes(3, 2, 3)),
    "its transpose": (lambda m, x, w: m.deconvolve(x, w), real(2, 4), real(2, 3, 3)),
    "log": (lambda m, a, b: m.log_product(a, b), real(2, 3), real(3, 4)),
    "max-times": (lambda m, a, b: m.max_product(a, b), positive(2, 3), positive(3, 4)),
}


def compare(function, arrays, on_device):
    def loss(m, given):
        result = function(m, *given)
        return (result * result * (0.3 + 1j) + result).real.sum()

    def norm(gradients):
        return sum((g * g.conj()).real.sum() for g in gradients)

    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    first = torch.autograd.grad(loss(Theirs(), tensors), tensors, create_graph=True)
    second = torch.autograd.grad(norm(first), tensors)
    slope = einfold.grad(lambda given: loss(OURS, given))
    ours = on_device(slope, arrays) + on_device(einfold.grad(lambda x: norm(slope(x))), arrays)
    for got, expected in zip(ours, first + second, strict=True):
        assert_allclose(got, expected.detach().resolve_conj().numpy(), 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, on_device):
    function, *makers = FUNCTIONS[name]
    rng = np.random.default_rng(0)
    compare(function, [make(rng) for make in makers], on_device)


@pytest.mark.parametrize("seed", range(20))
def test_random_einsums_of_real_and_complex_operands(seed, on_device):
    rng = np.random.default_rng(seed)
    equation, shapes = random_equation(rng, (1, 5), (1, 2, 3), 200)
    arrays = [np.asarray(rng.choice([real, complexes])(*shape)(rng)) for shape in shapes]
    compare(lambda m, *operands: m.einsum(equation, *operands), arrays, on_device)
