import copy
import gc

import numpy as np
import pytest

import einfold
from tests.memory import allocations
from tests.oracle import LAYOUTS, assert_same, expected, random_array, random_equation


def test_a_contraction_takes_any_strides_and_out(backend):
    rng = np.random.default_rng(0)
    contraction = einfold.compile("ij,jk", (30, 40), (40, 20), dtypes=["f4", "i1"], backend=backend)
    for layout in LAYOUTS * 2:
        a, b = random_array(rng, (30, 40), "f4", layout), random_array(rng, (40, 20), "i1", layout)
        out = np.empty((20, 30), "f4").T
        assert contraction(a, b, out=out) is out
        assert_same(out, expected("ij,jk", a, b))
        assert_same(contraction(a, b), out)


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        ([np.ones((2, 3))], einfold.ShapeError, "takes 2 operand"),
        ([np.ones((2, 3)), np.ones(1)], einfold.ShapeError, r"operand 1 has shape \(1,\)"),
        ([np.ones((2, 3), "f4"), np.ones(3)], einfold.DTypeError, "operand 0 has dtype float32"),
    ],
)
def test_a_contraction_refuses_other_shapes_and_dtypes(operands, error, message):
    with pytest.raises(error, match=message):
        einfold.compile("ij,j", (2, 3), (3,))(*operands)


@pytest.mark.parametrize("dtype", ["f8", "f2", "i4"])
def test_any_operands_can_be_constants(backend, dtype):
    rng = np.random.default_rng(1)
    for _ in range(30):
        equation, shapes = random_equation(rng, (1, 5), lengths=(0, *[1, 2, 3, 9] * 6))
        operands = [random_array(rng, shape, dtype, rng.choice(LAYOUTS)) for shape in shapes]
        constants = {at: a for at, a in enumerate(operands) if rng.random() < 0.6}
        variables = [a for at, a in enumerate(operands) if at not in constants]
        contraction = einfold.compile(equation, *variables, constants=constants, backend=backend)
        for _ in range(2):
            assert_same(contraction(*variables), expected(equation, *operands), equation)


def test_constants_are_copied_and_contracted_once():
    w = np.ones((40, 40))
    contraction = einfold.compile("i,ij,jk,kl->l", (40,), constants={1: w, 2: w, 3: w})
    w[...] = 0
    assert contraction(np.ones(40)).tolist() == [40**3] * 40
    kernels = [step["kernel"] for step in contraction.plan.steps]
    assert [kernel.startswith("constant") for kernel in kernels] == [True, True, False]


def test_changing_a_result_leaves_the_constants_alone():
    contraction = einfold.compile("ij->ji", constants={0: np.ones((2, 2))})
    contraction()[...] = 0
    assert contraction().sum() == 4


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2,)], {"constants": {2: [1]}}, "the operands are 0 to 1"),
        ([(2,), (2,)], {"constants": {0: [1]}}, r"2 were given beside 1 constant"),
        ([(2,)], {"constants": [0]}, "must map positions"),
        ([(2,), (2,)], {"dtypes": ["f4"]}, "dtypes has 1 entries"),
    ],
)
def test_bad_constants_and_dtypes_are_named(shapes, options, message):
    with pytest.raises(einfold.EinfoldError, match=message):
        einfold.compile("i,i", *shapes, **options)


def test_order_a_counts_the_constants_too():
    x, w = np.ones((3, 4), order="F"), np.ones((4, 5))
    assert einfold.compile("ij,jk", x, constants={1: w}, order="A")(x).flags.c_contiguous
    assert einfold.compile("ij,jk", x, constants={1: w.copy("F")}, order="A")(x).flags.f_contiguous


def test_a_contraction_can_be_copied():
    contraction = einfold.compile("i,i", (2,), (2,))
    assert copy.deepcopy(contraction)([1.0, 2.0], [3.0, 4.0]) == 11


def test_bare_shapes_have_the_dtype_that_is_asked_of_the_result():
    a = np.ones((3, 3), np.float32)
    result = einfold.compile("ij,jk", a.shape, a.shape, dtype="float32")(a, a)
    assert result.dtype == np.float32
    assert (result == 3).all()
    with pytest.raises(einfold.DTypeError, match="cannot be cast"):
        einfold.plan("ij,jk", a.shape, a.shape, dtypes="float64", dtype="float32")


def test_numpys_strategy_with_a_size_sets_max_size():
    operands = list(np.random.default_rng(0).random((3, 12, 12)))
    limited = einfold.plan("ij,jk,ki", *operands, optimize=("greedy", 24))
    assert limited.slice_count > 1
    for options in ({"optimize": "greedy"}, {"optimize": ("greedy", 1e9)}):
        same = einfold.plan("ij,jk,ki", *operands, max_size=24, **options)
        assert same.to_dict() == limited.to_dict()
    want = np.einsum("ij,jk,ki", *operands)
    assert np.isclose(einfold.einsum("ij,jk,ki", *operands, optimize=["greedy", 24]), want)
    program = einfold.Program.trace(lambda *x: einfold.einsum("ij,jk,ki", *x), *operands)
    assert np.isclose(program(*operands, optimize=("greedy", 24)), want)


@pytest.mark.parametrize("options", [{}, {"max_size": 100}])
def test_a_dropped_contraction_frees_its_constants_at_once(options):
    vector, matrix = np.ones(500), np.ones((500, 500))

    def used():
        contraction = einfold.compile("i,ij,j", vector, vector, constants={1: matrix}, **options)
        assert contraction(vector, vector) == matrix.size
        return contraction

    used()  # What it loads stays.
    gc.disable()
    try:
        with allocations() as traced:
            contraction = used()
            before = traced.held
            del contraction
            assert before - traced.held >= matrix.nbytes
    finally:
        gc.enable()
