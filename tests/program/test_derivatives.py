import itertools
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from einfold import Program, einsum, grad, jvp, vjp, vmap
from einfold.program.costs import tally
from tests import loops
from tests.oracle import BFLOAT16


def ring(*operands, **options):
    terms = ([n, (n + 1) % len(operands)] for n in range(len(operands)))
    return einsum(*(x for pair in zip(operands, terms) for x in pair), [], **options)


def scores_of(tables):
    """Of every assignment of a ring's labels."""
    states = itertools.product(range(len(tables[0])), repeat=len(tables))
    return {s: sum(t[pair] for t, pair in zip(tables, zip(s, s[1:] + s[:1]))) for s in states}


@pytest.mark.parametrize("semiring", loops.OPERATIONS)
def test_random_equations_with_windows_agree_with_differences_of_loops(semiring, on_device):
    rng = np.random.default_rng(list(loops.OPERATIONS).index(semiring))
    for _ in range(15):
        case = loops.random_case(rng, most_terms=60)
        operands = tuple(np.asarray(rng.uniform(0.5, 2, shape)) for shape in case.shapes)
        directions = tuple(np.asarray(rng.normal(size=shape)) for shape in case.shapes)
        ahead, behind = (
            loops.by_loops(case, [x + step * d for x, d in zip(operands, directions)], semiring)
            for step in (1e-7, -1e-7)
        )
        change = (np.nan_to_num(ahead) - np.nan_to_num(behind)) / 2e-7
        weights = np.asarray(rng.normal(size=change.shape))

        def function(*given, case=case):
            return einsum(case.equation, *given, semiring=semiring, **case.options)

        value, tangent = on_device(lambda *x: jvp(function, *x), operands, directions)
        _, cotangents = on_device(lambda *x: vjp(function, *x), operands, weights)
        assert_allclose(value, ahead, 1e-5, err_msg=case.equation)
        assert_allclose(tangent, change, 1e-5, 1e-5, err_msg=case.equation)
        total = sum(map(np.vdot, cotangents, directions))
        assert_allclose(total, np.vdot(weights, tangent), 1e-9, 1e-9, err_msg=case.equation)


@pytest.mark.parametrize("count", [3, 10, 40])
def test_all_the_gradients_cost_three_forward_passes(count):
    matrices = [np.full((6, 6), 1 / 6)] * count
    everything = Program.trace(lambda *x: vjp(ring, x, 1.0), *matrices)
    assert everything.multiply_adds <= 3 * Program.trace(ring, *matrices).multiply_adds + 72
    assert_allclose(everything(*matrices)[1], matrices)


def test_a_stored_window_stays_whole_until_a_step_meets_its_labels():
    def separable(image, mix, taps):
        return einsum("c[x+k],oc,ok->ox", image, mix, taps, optimize=False)

    arrays = np.ones((16, 100)), np.ones((4, 16)), np.ones((4, 9))
    everything = Program.trace(lambda *x: vjp(separable, x, np.ones((4, 92))), *arrays)
    assert everything.multiply_adds == 3 * (16 * 100 * 4 + 4 * 92 * 9)


def test_a_memory_limit_holds_for_each_gradient_too():
    rng = np.random.default_rng(0)
    matrices = list(rng.normal(size=(4, 8, 8)))
    limited = Program.trace(grad(lambda x: ring(*x, max_size=16)), matrices)
    assert [step.primitive.options for step in limited._recording.graph.steps] == [
        {"max_size": 16}
    ] * 4
    assert_allclose(limited(matrices), grad(lambda x: ring(*x))(matrices))
    with pytest.raises(einfold.TraceError, match="neither of memory_limit and max_size"):
        grad(lambda x: ring(*x, max_size=16, semiring="max-plus"))(matrices)


@pytest.mark.parametrize("scale", [1, 3000])
def test_the_gradient_of_a_log_contraction_is_its_marginals(scale, on_device):
    tables = np.random.default_rng(0).normal(size=(4, 3, 3)) * scale
    tables[0, 0], tables[1, :, 1], tables[2, 2, 0] = -np.inf, -np.inf, -np.inf
    scores, expected = scores_of(tables), np.zeros(tables.shape)
    total = np.logaddexp.reduce(list(scores.values()))
    for states, score in scores.items():
        expected[range(4), states, np.roll(states, -1)] += np.exp(score - total)
    marginals = on_device(grad(lambda x: ring(*x, semiring="log")), tables)
    assert_allclose(marginals, expected, 1e-9, 1e-200)


@pytest.mark.parametrize("semiring", ["max-plus", "min-plus"])
def test_the_gradient_of_max_plus_marks_one_best_assignment_despite_ties(semiring, on_device):
    batch = np.random.default_rng(0).integers(0, 2, (20, 4, 3, 3)).astype(np.float32)
    marks = on_device(vmap(grad(lambda x: ring(*x, semiring=semiring))), batch)
    for tables, marked in zip(batch, marks):
        which, states, following = marked.nonzero()
        assert which.tolist() == [0, 1, 2, 3] and marked.sum() == 4
        assert_array_equal(following, np.roll(states, -1))
        scores = scores_of(tables)
        assert scores[tuple(states)] == (max if semiring == "max-plus" else min)(scores.values())


def test_a_dense_cotangent_of_a_large_max_plus_product_is_routed_in_pieces(on_device):
    a, b = np.random.default_rng(0).normal(size=(2, 60, 60))
    got = on_device(grad(lambda a, b: einsum("ij,jk", a, b, semiring="max-plus").sum()), a, b)
    best = (a[:, :, None] + b).argmax(1)
    assert_array_equal(got, (best[:, None] == np.arange(60)[:, None]).sum(2))


def test_ties_share_the_gradient_of_max_and_maximum_evenly():
    x = np.array([1.0, 3, 3, 3])
    assert_allclose(grad(lambda x: x.max())(x), [0, 1 / 3, 1 / 3, 1 / 3])
    assert_array_equal(grad(lambda x: np.maximum(x, 3).sum())(x), [0, 0.5, 0.5, 0.5])
    assert_array_equal(grad(lambda x: np.minimum(x, x).sum())(x), [1, 1, 1, 1])


def test_a_loser_with_an_infinite_slope_does_not_reach_the_tangent():
    x, ones = np.array([0.0, 4]), np.ones(2)
    assert_array_equal(jvp(lambda x: np.maximum(np.sqrt(x), 1), (x,), (ones,))[1], [0, 0.25])
    assert jvp(lambda x, fixed: np.log(x).max(), (x, {"a": x}), (ones, None))[1] == 0.25


def test_max_times_has_a_slope_at_a_zero_entry(on_device):
    slope = grad(lambda x, y: einsum("i,i->i", x, y, semiring="max-times").sum())
    assert_array_equal(on_device(slope, np.array([0.0, 1]), np.array([2.0, 3])), [2, 3])


def test_slopes_at_zero_are_finite_where_the_function_is_smooth():
    assert grad(lambda x: x**0 + x**1 + x**2 + x**3 + abs(x) + abs(x * 1j))(0.0) == 1
    assert grad(grad(lambda x: x**1 + x**2.0 + x**3))(0.0) == 2
    assert grad(lambda x, y: x**y, (0, 1))(0.0, 2.0) == (0, 0)
    assert grad(lambda x, y: x**y, (0, 1))(0.0, 0.0) == (0, 0)


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f4", "f8", "c8"], ids=str)
def test_a_gradient_has_its_inputs_dtype(dtype, on_device):
    x = np.array([[1, 2], [0, 1]]).astype(dtype)
    z = np.array([1 + 1j, 2j])
    through_complex = on_device(grad(lambda x: einsum("ij,j->", x.astype("c16"), z).imag), x)
    expected = [[1 + 1j, 2]] * 2 if dtype == "c8" else [[1, 2]] * 2
    assert_array_equal(through_complex, np.array(expected).astype(dtype), strict=True)
    for semiring in ["sum-product"] + ["log", "max-plus"] * (dtype != "c8"):
        slope = grad(lambda x, s=semiring: abs(ring(x, x * 2, x / 4, semiring=s)) + x.real.max())
        got, wide = on_device(slope, x), slope(x.astype("c16" if dtype == "c8" else "f8"))
        assert got.dtype == dtype
        assert_allclose(got.astype(wide.dtype), wide, 2e-2)


def test_integers_have_no_derivative():
    x, at = np.arange(3.0), np.array([2, 2])

    def function(x, at):
        return einfold.take(x, at), at + 1

    _, (for_x, for_at) = vjp(function, (x, at), ([1, 2], None))
    assert (for_x.tolist(), for_at) == ([0, 0, 3], None)
    _, (tangent, none) = jvp(function, (x, at), (x, None))
    assert (tangent.tolist(), none) == ([2, 2], None)
    with pytest.raises(einfold.DTypeError, match="int64 has no gradient"):
        grad(lambda x, at: function(x, at)[0].sum(), 1)(x, at)


def test_a_missing_rule_raises_unless_nothing_needs_it():
    with pytest.raises(einfold.TraceError, match="floor_divide has no linearisation rule"):
        grad(lambda x: x // 2)(3.0)
    assert grad(lambda x: x * (einfold.stop_gradient(x) // 2))(5.0) == 2
    assert grad(lambda x: x * einfold.stop_gradient(x // 2) * (x // 2 > 0))(5.0) == 2


def test_nested_derivatives_do_not_confuse_their_variables():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert grad(lambda x: x * grad(lambda y: x * y)(x))(3.0) == 6
    assert grad(lambda x: jvp(lambda y: x * y * y, (x,), (x,))[1])(2.0) == 24
    assert grad(grad(grad(np.sin)))(0.0) == -1


def test_grad_of_vmap_and_of_containers_with_unused_members():
    xs, named = np.arange(6.0).reshape(3, 2), {"w": np.ones(2), "unused": [np.ones(3)]}
    got = grad(lambda word, p: vmap(lambda x: (x @ p[word]) ** 2)(xs).sum(), -1)("w", named)
    assert_array_equal(got["w"], 2 * xs.sum(1) @ xs)
    assert_array_equal(got["unused"], [np.zeros(3)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: grad(np.sin)(x), r"real scalar result, not float64\[2\]"),
        (lambda x: grad(lambda x: x.sum() * 1j)(x), r"not complex128\[\]"),
        (lambda x: grad(lambda x: (x.sum(), x.sum()))(x), "not a tuple"),
        (lambda x: grad(np.sum, 1)(x), "argnums=1"),
        (lambda x: grad(np.sum, (0, -1))(x), "distinct"),
        (lambda x: vjp(np.sin, x, x), "primals must be a tuple"),
        (lambda x: vjp(np.sin, (x,), 1.0), r"cotangent 0 is float64\[\]"),
        (lambda x: jvp(np.sin, (x,), (x * 1j,)), "tangent 0 is complex128"),
        (lambda x: jvp(np.sin, (x,), x), "tangents must match a tuple"),
        (lambda x: vjp(np.sin, (x,), None), "cotangent 0 is None"),
        (lambda x: grad(lambda x: x.astype(object).astype(float).sum())(x), "dtype object"),
        (lambda x: vjp(None, (x,), x), "a function is needed"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(einfold.EinfoldError, match=message):
        call(np.ones(2))


@pytest.mark.parametrize(
    ("semiring", "value"), [("max-plus", np.inf), ("min-plus", -np.inf), ("max-times", np.inf)]
)
def test_a_term_that_is_left_out_stays_so_beside_an_infinity(semiring, value):
    rng, step = np.random.default_rng(0), 2**-20
    for number in range(15):
        case, operands, path = loops.spoiled_case(rng, value, most_terms=100)
        operands = [np.asarray(x + rng.random(x.shape)) for x in operands]  # No two terms tie.
        tangents = [np.asarray(rng.random(x.shape)) for x in operands]
        options = {"semiring": semiring, "optimize": path, **case.options}
        contract = partial(einfold.einsum, case.equation, **options)
        want = loops.by_loops(case, operands, semiring)
        moved = loops.by_loops(case, [x + step * dx for x, dx in zip(operands, tangents)], semiring)
        got, tangent = einfold.jvp(contract, tuple(operands), tuple(tangents))
        np.testing.assert_allclose(got, want, err_msg=str(number))
        finite = np.isfinite(want)
        slopes = (moved[finite] - want[finite]) / step
        np.testing.assert_allclose(np.asarray(tangent)[finite], slopes, 1e-4, err_msg=str(number))


def test_an_infinite_weight_that_meets_only_padding_has_no_gradient():
    def best(x, w):
        return einfold.einsum("[x+k-1],k->x", x, w, semiring="max-plus", sizes={"x": 1})[0]

    gradients = grad(best, (0, 1))(np.array([1.0, 5.0]), np.array([np.inf, 1.0, 2.0]))
    assert [each.tolist() for each in gradients] == [[0, 1], [0, 0, 1]]


@pytest.mark.parametrize("read", [lambda x, i: x[i], lambda x, i: einfold.take(x, i, 0)])
def test_the_gradient_through_many_reads_does_work_in_proportion(read):
    def work(count):
        x = np.arange(count * 50.0).reshape(count, 50)
        slope = einfold.grad(lambda x: (np.stack([read(x, i) for i in range(count)]) ** 2).sum())
        program = einfold.Program.trace(slope, x)
        assert_allclose(program(x), 2 * x)
        return sum(tally(program._recording.graph)[0])

    assert work(260) < 30 * work(13)
