"""The layout of a new result. NumPy's own flags are the oracle."""

import numpy as np
import pytest

import einfold
from tests.oracle import assert_same, expected, random_array, random_equation


def wanted_order(operands):
    matrices = [x.flags for x in operands if x.ndim > 1]
    return "F" if matrices and all(x.f_contiguous and not x.c_contiguous for x in matrices) else "C"


def assert_laid_out(result, order, note=""):
    assert np.asarray(result).flags[order], note


@pytest.mark.parametrize("options", [{}, {"max_size": 4}, {"dtype": "c16"}])
def test_a_new_result_is_row_major_unless_the_operands_are_column_major(backend, options):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(60):
        equation, shapes = random_equation(rng, (2, 3), (1, 2, 3, 5, 17), 4000)
        layouts = rng.choice(["F", "C", "permuted", "stepped"], len(shapes), p=[0.7, 0.1, 0.1, 0.1])
        operands = [random_array(rng, shape, "f8", way) for shape, way in zip(shapes, layouts)]
        result = einfold.einsum(equation, *operands, backend=backend, **options)
        assert np.array_equal(result, expected(equation, *operands))
        assert_laid_out(result, wanted_order(operands), equation)
        if not result.flags.c_contiguous & result.flags.f_contiguous:
            seen.add(wanted_order(operands))
    assert seen == {"C", "F"}


@pytest.mark.parametrize("order", "CF")
def test_every_entry_point_follows_the_rule(backend, order):
    rng = np.random.default_rng(1)
    a, b = (random_array(rng, shape, "f4", order) for shape in [(300, 40), (40, 3)])
    on = {"backend": backend}
    results = [
        einfold.einsum("ij,jk->ik", a, b, **on),
        einfold.einsum("ij,jk->ki", a, b, **on),
        einfold.einsum("ij,jk->kik", a, b, **on),
        einfold.einsum("ij,j->ij", a, b[:, 0], **on),
        einfold.einsum("ij->ji", a, dtype="f8", **on),
        einfold.einsum("ij,k->ji", a, np.ones(0), **on),
        einfold.einsum("ij,jk->ki", a, b, progress=lambda *_: None, **on),
        einfold.einsum("i[x+j-1],jk->kix", a, b, sizes={"x": 40}, **on),
        einfold.einsum("i[x+j-1],jk->kix", a, b, sizes={"x": 40}, boundary="normalize", **on),
        einfold.tensordot(a, b, 1, **on),
        einfold.compile("ij,jk->ki", a.shape, b.shape, dtypes="f4", **on)(a, b),
        einfold.compile("ij,jk->ki", a, constants={1: b}, **on)(a),
    ]
    for number, result in enumerate(results):
        assert_laid_out(result, order, number)


def test_a_constant_counts_as_it_was_given():
    a, tall = np.ones((3, 4), order="F"), np.ones((8, 5), order="F")
    assert_laid_out(einfold.compile("ij,jk", a, constants={1: tall[:4]})(a), "C")


def test_any_order_gives_a_dense_result_and_keeps_views(backend):
    rng = np.random.default_rng(2)
    a, b = random_array(rng, (6, 40, 5)), random_array(rng, (5, 33))
    result = einfold.einsum("aij,jk->ika", a, b, order="any", backend=backend)
    assert_same(result, expected("aij,jk->ika", a, b))
    assert np.shares_memory(result.ravel("K"), result)
    assert np.shares_memory(einfold.einsum("aij->jai", a, order="any", backend=backend), a)


def test_the_results_of_programs_are_row_major():
    a, b = np.ones((30, 40), order="F"), np.ones((40, 3), order="F")

    def product(x, y):
        return einfold.einsum("ij,jk->ki", x, y)

    value, tangent = einfold.jvp(lambda x, y: np.tanh(product(x, y)).T, (a, b), (a, b))
    gradient = einfold.grad(lambda x, y: (product(x, y) ** 2).sum())(a, b)
    for result in (value, tangent, gradient, einfold.vmap(lambda x: x + 1)(a)):
        assert_laid_out(result, "C")


def test_tensors_are_row_major_whatever_their_operands_are():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(40, 30).T, torch.ones(3, 40).T.requires_grad_()
    layer = einfold.compile("ij,jk->ik", b, constants={0: a})
    results = [einfold.einsum("ij,jk->ik", a, x) for x in (b, b.detach())]
    results += [layer(b), layer(b.detach())]
    assert all(result.is_contiguous() for result in results)
    assert torch.autograd.grad(results[0].sum(), b)[0].stride() == b.stride()
    assert einfold.einsum("ij,jk->ik", a, b, order="F").T.is_contiguous()
    assert_laid_out(einfold.einsum("ij,jk->ik", a.numpy(), b.detach().numpy()), "F")
