import gc
import itertools
import operator
import tracemalloc
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from einfold import Program, einsum
from tests.oracle import BFLOAT16

X = np.arange(1.0, 7).reshape(2, 3)


def primitives(program):
    return Counter(step.primitive.name for step in program._recording.graph.steps)


def test_equal_expressions_are_kept_once_and_dead_ones_not_at_all():
    def function(x):
        np.cos(x)
        return np.exp(x + 1) * einsum("ij->j", x) + einsum("ab->b", x) / np.exp(x + 1)

    program = Program.trace(function, X)
    assert primitives(program) == {"add": 2, "exp": 1, "einsum": 1, "multiply": 1, "divide": 1}
    assert "%3: float64[2, 3] = exp(%2)" in str(program).splitlines()


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_a_step_that_einsums_share_is_computed_once(dtype, on_device):
    def function(a, b, c, d):
        return (
            einsum("ij,jk,kl->il", a, b, c),
            einsum("zw,yz,xy->wx", d, b, a),
            einsum("qp,rq->pr", b, a),
        )

    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, s).astype(dtype) for s in ((2, 30), (30, 3), (3, 40), (3, 50))]
    program = Program.trace(function, *arrays)
    assert program.multiply_adds == 2 * 3 * (30 + 40 + 50)
    for got, expected in zip(on_device(program, *arrays), function(*arrays)):
        assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("equations", "products"),
    [(["abc", "abd"], 3), (["cab", "dab"], 3), (["ab", "abc"], 2), (["abcd", "abce", "eab"], 5)],
)
def test_einsums_are_ordered_so_that_they_share_steps(equations, products):
    def chain(matrices):
        terms = [x for n, matrix in enumerate(matrices) for x in (matrix, [n, n + 1])]
        return einsum(*terms, [0, len(matrices)])

    def function(named):
        return [chain([named[name] for name in names]) for names in equations]

    named = dict(zip("abcde", np.random.default_rng(0).normal(size=(5, 10, 10))))
    program = Program.trace(function, named)
    assert program.multiply_adds == products * 10**3
    assert_allclose(program(named), function(named))


def test_a_step_is_not_shared_where_that_would_cost_more():
    a, b, x = np.ones((50, 50)), np.ones((50, 50)), np.ones(50)
    program = Program.trace(lambda a, b, *xs: [einsum("ij,jk,k", a, b, x) for x in xs], a, b, x, x)
    assert program.multiply_adds == 4 * 50**2


def test_a_step_that_repeats_within_one_einsum_is_computed_once():
    a, path = np.arange(9.0).reshape(3, 3), [(0, 1), (0, 1), (0, 1)]
    program = Program.trace(lambda a: einsum("ij,jk,kl,lm->im", a, a, a, a, optimize=path), a)
    assert program.multiply_adds == 2 * 27
    assert_array_equal(program(a), np.linalg.matrix_power(a, 4))


def test_a_value_is_freed_or_overwritten_after_its_last_use():
    def chain(x):
        for _ in range(20):
            x = einfold.concatenate([np.tanh(x[1:]) + 1, x[:1]])
        return x

    x = np.ones(100_000)
    program = Program.trace(chain, x)
    program(x)
    tracemalloc.start()
    result = program(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.2 * x.nbytes
    assert_allclose(result, chain(x), 1e-14)


def test_nothing_is_overwritten_while_a_view_of_it_is_in_use(on_device):
    def function(x):
        y, z = x + 1, x * 3
        view = y.T
        return y * 2 + view, z[::-1] - z, einsum("ii->i", y)

    x = np.arange(9.0).reshape(3, 3)
    for got, expected in zip(on_device(Program.trace(function, x), x), function(x)):
        assert_array_equal(got, expected)


def test_results_are_new_writable_arrays_that_overlap_nothing():
    constant = np.ones(2000)

    def function(x):
        y = x + 1
        return x, x.T, y, y, y[0], np.broadcast_to(y, (2, 2, 3)), constant

    program = Program.trace(function, X)
    constant[0] = 5
    results = [*program(X), *program(X)]
    assert results[-1][0] == 1
    assert all(result.flags.writeable for result in results)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([X, *results], 2))


def test_a_small_array_that_changes_during_the_trace_counts_as_it_was():
    def function(x):
        mask, parts = np.zeros(3), []
        for at in range(3):
            mask[at] = 1
            parts.append(x * mask)
        return sum(parts)

    assert_array_equal(Program.trace(function, X)(X), function(X))


def test_in_place_operators_work_where_nothing_else_sees_the_change():
    def function(x):
        y = x.astype(np.float32) * 2
        earlier, total = y + 1, y.sum()
        first = total
        y += x
        y /= 2
        total += 1
        return y, earlier, first, total

    for got, expected in zip(Program.trace(function, X)(X), function(X)):
        assert_array_equal(got, expected, strict=True)


def test_a_python_integer_never_wraps(on_device):
    x = np.array([1, 100], np.int8)

    def compare(x, n):
        return einfold.stack([x < n, n == x, x > -200, np.clip(x, -200, 300) == x])

    assert_array_equal(on_device(Program.trace(compare, x, 300), x, 300), compare(x, 300))
    with pytest.raises(einfold.DTypeError, match="int8 cannot hold the number 300"):
        on_device(Program.trace(np.multiply, x, 3), x, 300)


def test_a_value_that_outlives_its_trace_is_refused():
    kept = []
    Program.trace(kept.append, X)
    with pytest.raises(einfold.TraceError, match="a trace that has ended"):
        einfold.grad(lambda x: (x * kept[0]).sum())(X)


OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "eq"]


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "f2", BFLOAT16, "f4", "c8"], ids=str)
def test_dtypes_are_promoted_as_in_numpy(dtype, on_device):
    x = np.array([[1, 2, 3], [3, 1, 2]]).astype(dtype)
    functions = [getattr(operator, name) for name in OPERATORS]
    functions += [np.maximum, lambda a, b: np.where(a == 1, a, b), lambda a, b: (a * b).sum(0)]
    for function, other in itertools.product(
        functions, [2, 0.5, np.float32(2), np.int8([1, 2, 3])]
    ):
        try:
            expected = function(x, other)
        except TypeError:
            with pytest.raises(einfold.DTypeError):
                Program.trace(function, x, other)
            continue
        if x.dtype == BFLOAT16 and type(other) in (int, float) and expected.dtype.kind == "f":
            expected = expected.astype(BFLOAT16)  # Some versions of NumPy widen it.
        if x.dtype == bool and function is operator.pow:
            continue  # NumPy's own answer depends on the exponent's value.
        closed = Program.trace(lambda x, f=function, other=other: f(x, other), x)
        for got in on_device(closed, x), on_device(Program.trace(function, x, other), x, other):
            assert got.dtype == expected.dtype, (function, other)
            assert_allclose(got.astype(complex), expected.astype(complex), 1e-2)


def test_numpys_functions_and_einfolds_other_spellings_are_traced(on_device):
    def function(x):
        joined = np.concatenate([np.stack(list(x), 1).T, np.take(x, [1], 0)])
        square = einfold.tensordot(einfold.transpose(joined), np.reshape(x, (3, 2), "F"), 1)
        return np.sum(np.split(square, 2, 1)[1], axis=-1, keepdims=True).clip(max=50) + np.max(+x)

    assert_array_equal(on_device(Program.trace(function, X), X), function(X), strict=True)
    assert_array_equal(
        Program.trace(lambda x: np.pad(x, {-1: 1}), X)(X), np.pad(X, [(0, 0), (1, 1)])
    )


@pytest.mark.gpu
def test_arrays_that_a_function_captures_may_be_on_the_gpu_or_the_host():
    import cupy

    there = cupy.asarray(X)

    def function(x):
        return (X * (there * x) + (there @ x.T).sum() + einfold.take(there, [0]) * x).sum()

    expected = X * X + X.sum(0) * X.size + 6 * X[0, 0] / 6
    assert_allclose(einfold.grad(function)(there).get(), expected)
    program = Program.trace(function, there)
    assert_allclose(Program.from_json(program.to_json())(X), program(there).get())
    with pytest.raises(einfold.DeviceError):
        einfold.grad(function)(X)


def test_arguments_and_results_may_be_nested():
    Pair = namedtuple("Pair", "left right")

    def function(pair, more):
        return {"sum": pair.left + pair.right, "rest": [more["a"][0] * more["b"], None]}

    program = Program.trace(function, Pair(X, X), {"a": [X], "b": [1, 2, 3]})
    result = program((X, 2 * X), {"b": [0, 1, 0], "a": (X,)})
    assert_array_equal(result["sum"], 3 * X)
    assert_array_equal(result["rest"][0], X * [0, 1, 0])
    assert result["rest"][1] is None
    with pytest.raises(einfold.ArgumentError, match=r"the keys \['a', 'b'\]"):
        program((X, X), {"a": [X]})


def test_a_program_refuses_other_shapes_and_dtypes_but_takes_any_strides():
    program = Program.trace(lambda x: x.reshape(-1) @ x.reshape(-1), X)
    assert program(np.asfortranarray(X).astype(">f8"), backend="numpy") == 91
    with pytest.raises(einfold.ShapeError, match=r"is float64\[3, 2\], .* for float64\[2, 3\]"):
        program(X.T)
    with pytest.raises(einfold.DTypeError, match="is float32"):
        program(X.astype(np.float32))
    with pytest.raises(einfold.ArgumentError, match="1 member"):
        program(X, X)


def test_threads_can_trace_and_run_at_once():
    def work(n):
        return einfold.vmap(einfold.grad(lambda x: (x * x * n).sum()))(X)

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(work, range(40))), [2 * n * X for n in range(40)])


def assign_to_untraced(x):
    X.copy()[0] = x[0]


def write_to_a_reshaped(x):
    flat = x.reshape(-1)
    flat *= 2
    return x + 1


def accumulate_under_two_names(x):
    total = same = X.copy()
    total += x
    return 2 * same


def accumulate_with_out(x):
    total = X.copy()
    np.add(total, x, out=total)
    return total


def accumulate_in_a_view(x):
    total = X.copy()
    rows = total[:]
    rows += x
    return total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"branching .* <traced bool\[\] from greater>"),
        (lambda x: float(x.sum()), r"float\(\) needs the value"),
        (lambda x: [1, 2][x.astype(int).sum()], "an index"),
        (lambda x: np.sum([x, x]), "making an array"),
        (lambda x: X[x.astype(int)], "indexing one"),
        (np.linalg.inv, r"numpy\.linalg\.inv is not supported"),
        (np.arctan, r"numpy\.arctan is not supported"),
        (np.add.accumulate, r"numpy\.add\.accumulate is not supported"),
        (lambda x: x.nonzero(), "'nonzero' is not supported"),
        (lambda x: x << 1, r"numpy\.left_shift is not supported"),
        (lambda x: x.sum(where=x > 0), r"numpy\.sum .* 'where'"),
        (lambda x: np.where(x > 0), r"numpy\.where"),
        (lambda x: np.pad(x, 1, "edge"), "mode='edge'"),
        (lambda x: x[: x.argmax()], "a length that is known"),
        (lambda x: np.linalg.norm(x, 2), "ord=2"),
        (lambda x: x[x > 0], "indexing with a"),
        (lambda x: einsum("ij", x, out=X), "none of out"),
        (assign_to_untraced, "numpy.zeros_like"),
        (lambda x: np.add.at(np.arange(3.0), 0, x.sum()), "numpy.zeros_like"),
        (accumulate_under_two_names, "another name or a view"),
        (accumulate_with_out, "another name or a view"),
        (accumulate_in_a_view, "another name or a view"),
        (lambda x: np.add(x, x, out=X), "another name or a view"),
        (lambda x: Program.trace(lambda y: x + y, X), "another trace"),
        (lambda x: f"{x.sum():.2f}", "formatting needs the value"),
        (lambda x: np.take(x, [-1], mode="clip"), "unlike einfold.take"),
        (write_to_a_reshaped, "used after an in-place operator"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(einfold.TraceError, match=message):
        Program.trace(function, X)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x + x.T, ValueError),
        (lambda x: x @ x, ValueError),
        (lambda x: x @ x[:1], ValueError),
        (lambda x: x.reshape(4, -1), ValueError),
        (lambda x: x.transpose(0, 0), ValueError),
        (lambda x: x.sum((1, 1)), ValueError),
        (lambda x: x.max(2), IndexError),
        (lambda x: x[:0].max(0), ValueError),
        (lambda x: x[2], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[0.5:], TypeError),
        (lambda x: np.pad(x, -1), ValueError),
        (lambda x: np.broadcast_to(x, 3), ValueError),
        (lambda x: x & x, TypeError),
        (lambda x: x * "text", TypeError),
        (lambda x: einsum("ij,jk", x, x), ValueError),
    ],
)
def test_a_mistake_raises_the_class_that_numpy_does(function, error):
    with pytest.raises(error):
        function(X)
    with pytest.raises(error) as raised:
        Program.trace(function, X)
    assert isinstance(raised.value, einfold.EinfoldError)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x**2,
        lambda x: x**2.0,
        lambda x: x**3,
        lambda x: np.power(x, 2),
        np.conj,
        lambda x: x.conj(),
    ],
)
def test_bools_get_the_dtype_that_numpy_gives_them(function):
    bools = X > 2
    assert_array_equal(Program.trace(function, bools)(bools), function(bools), strict=True)


def test_a_contraction_can_be_traced_with_its_constants():
    layer = einfold.compile("i,ij,jk->k", (2,), constants={1: X, 2: X.T})
    assert_allclose(einfold.grad(lambda v: layer(v).sum())(np.ones(2)), (X @ X.T).sum(1))
    with pytest.raises(einfold.ShapeError, match="compiled for"):
        einfold.vmap(layer)(X)


def test_release_memory_frees_what_transformations_and_indexing_keep():
    def use(length):
        gradient = einfold.grad(lambda x: einfold.tensordot(einfold.take(x, [0, 1]), x, 0).sum())
        return gradient(np.ones(length)), einfold.take(np.ones(length), 0)

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    use(2)
    tracemalloc.start()
    try:
        for length in range(3, 23):
            use(length)
        before = held()
        einfold.release_memory()
        assert held() < before / 5
    finally:
        tracemalloc.stop()
    assert use(3)[0].tolist() == [5, 5, 2]


def test_an_einsum_reads_another_dtype_without_a_copy():
    field, weights = np.full((40, 200, 200), 200, np.uint8), np.arange(40.0)

    def sums(field, weights):
        return einfold.einsum("ijk,i->j", field, weights), field.sum((1, 2))

    program = einfold.Program.trace(sums, field, weights)
    program(field, weights)
    tracemalloc.start()
    try:
        got = program(field, weights)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < field.nbytes
    for each, want in zip(got, (np.einsum("ijk,i->j", field, weights), field.sum((1, 2)))):
        np.testing.assert_array_equal(each, want, strict=True)


def test_a_cast_keeps_its_value_wherever_it_is_read():
    def reads(x, weights):
        doubled = x + x
        wide, whole, shown = doubled.astype("f8"), weights.astype("i8"), x.astype("c16")
        tripled = doubled * 3  # It must not overwrite what the einsum has yet to read.
        return tripled, wide @ weights, whole @ whole, shown @ shown, shown

    x, weights = np.arange(5, dtype="f4"), np.arange(5) + 0.5
    for got, want in zip(einfold.Program.trace(reads, x, weights)(x, weights), reads(x, weights)):
        np.testing.assert_array_equal(got, want, strict=True)
