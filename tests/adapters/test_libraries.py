"""JAX, Dask and units: the result is their own kind of array, with the usual values."""

import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
import xarray
from numpy.testing import assert_allclose

import einfold

CONTRACTIONS = [
    ("ij,jk,kl->li", [(4, 5), (5, 6), (6, 3)], {}),
    ("...ii,j,k->...j", [(1, 4, 4), (5,), (3,)], {}),
    ("ij,ij->ji", [(5, 1), (5, 4)], {}),
    ("ij->ji", [(5, 4)], {}),
    ("ij,j->i", [(3, 0), (0,)], {}),
    ("ij->jii", [(3, 4)], {}),
    ("b[x+k-1],k->bx", [(4, 5), (3,)], {"sizes": {"x": 5}, "boundary": "normalize"}),
    ("ij,jk,k->i", [(4, 5), (5, 3), (3,)], {"semiring": "log"}),
    ("s(hd),(hd)t->(ht)s", [(4, 15), (15, 2)], {"sizes": {"h": 3}}),
    ("(ab)c,a->(cb)", [(6, 0), (2,)], {}),
    ("([x+k]c),kc->(xc)", [(14,), (3, 2)], {"semiring": "max-plus"}),
]


def draw(*shapes):
    return [np.random.default_rng(at).random(shape, np.float32) for at, shape in enumerate(shapes)]


def refuse_to_compute(*_, **__):
    raise AssertionError("a Dask array was computed")


@pytest.fixture(params=["jax", "dask"])
def through_library(request):
    """Calls a function on the library's arrays, under `jit` or lazily, and gives NumPy's back."""

    def on_jax(function, *arrays):
        result = jax.jit(function)(*arrays)
        assert isinstance(function(*map(jnp.asarray, arrays)), jax.Array)
        return np.asarray(result)

    def on_dask(function, *arrays):
        with dask.config.set(scheduler=refuse_to_compute):
            result = function(*(da.from_array(x, 2 + at % 2) for at, x in enumerate(arrays)))
        computed = result.compute(scheduler="sync")
        assert (computed.shape, computed.dtype) == (result.shape, result.dtype)
        return computed

    return on_jax if request.param == "jax" else on_dask


@pytest.mark.parametrize(("equation", "shapes", "options"), CONTRACTIONS)
def test_an_einsum_stays_in_its_library(through_library, equation, shapes, options):
    operands = draw(*shapes)
    got = through_library(lambda *x: einfold.einsum(equation, *x, **options), *operands)
    want = einfold.einsum(equation, *operands, backend="numpy", **options)
    assert_allclose(got, want, rtol=1e-5, strict=True)


def loss(w, x):
    hidden = np.tanh(einfold.einsum("ij,j->i", w, x))
    return np.where(hidden > 0.7, hidden[::-1], 0).sum() + einfold.take(x, [1, 1]).max()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: einfold.tensordot(einfold.transpose(a), b, (0, 1)),
        lambda a, b: einfold.compile(
            "ij,jk,k->i", a, constants={1: np.eye(4, dtype="f"), 2: np.ones(4, "f")}
        )(a),
        lambda a, b: einfold.take(einfold.concatenate([a, b]), [[5, -1]], 0),
        lambda a, b: einfold.take_along_axis(a, np.arange(3)[:, None], 1),
        lambda a, b: einfold.scatter_add(a, [[0, 0, 1, 1]], b, 1),
        lambda a, b: einfold.vmap(einfold.grad(loss), (None, 0))(a, b),
        lambda a, b: einfold.Program.trace(loss, a, b[0])(a, b[0]),
    ],
    ids=["axes", "compile", "take", "lanes", "scatter", "transforms", "program"],
)
def test_every_entry_point_stays_in_its_library(through_library, function):
    a, b = draw((3, 4), (3, 4))
    assert_allclose(through_library(function, a, b), function(a, b), rtol=1e-5, strict=True)


def test_jax_differentiates_and_batches_a_call():
    a, x = (jnp.asarray(each * (1 + 0.5j)) for each in draw((3, 5), (2, 5)))

    def gradients(einsum):
        return jax.jit(jax.vmap(jax.grad(lambda v: einsum(v).sum().real)))(x)

    got = gradients(lambda v: einfold.einsum("ij,j,k->i", a, v, v))
    assert_allclose(got, gradients(lambda v: a @ v * v.sum()), rtol=1e-5)
    got = gradients(lambda v: einfold.einsum("[x+k],k->x", v, a[:, 0]) ** 2)
    assert_allclose(got, gradients(lambda v: jnp.convolve(v, a[::-1, 0], "valid") ** 2), rtol=1e-5)


def test_jax_gets_einfolds_order_and_promotes_in_its_own_way():
    column, row = jnp.ones((50, 1), jnp.bfloat16), jnp.ones((1, 50), jnp.bfloat16)

    def largest(**options):
        traced = jax.make_jaxpr(lambda *x: einfold.einsum("ij,jk,kl,->il", *x, 2.0, **options))
        jaxpr = traced(column, row, column)
        assert jaxpr.out_avals[0].dtype == jnp.bfloat16
        return max(value.aval.size for each in jaxpr.eqns for value in each.outvars)

    assert (largest(), largest(optimize=False)) == (50, 2500)


def test_a_value_that_jax_traces_cannot_be_a_constant():
    with pytest.raises(einfold.TraceError, match="traced by JAX"):
        jax.jit(lambda w: einfold.compile("i,i", (2,), constants={1: w})(w))(jnp.ones(2))


def test_dask_is_not_computed_by_planning_or_by_xarray_and_keeps_its_blocks():
    lazy = da.ones((40, 30), chunks=10)
    field = xarray.DataArray(lazy, dims=["time", "x"])
    with dask.config.set(scheduler=refuse_to_compute):
        assert einfold.plan("ij,kj", lazy, field).multiply_adds == 40 * 30 * 40
        result = xarray.dot(field, field.rename(time="other"), backend="einfold")
    assert result.data.chunksize == (10, 10)
    assert (result == 30).all()
    with pytest.raises(einfold.ShapeError, match="compute_chunk_sizes"):
        einfold.einsum("i->", lazy[lazy > 0])


def test_a_diagonal_of_dasks_may_cross_blocks_that_are_not_square():
    (a,) = draw((6, 6))
    got = einfold.einsum("ii->i", da.from_array(a, (2, 3))).compute(scheduler="sync")
    assert_allclose(got, a.diagonal(), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
def test_dasks_blocks_add_up_in_the_dtype_of_the_result(dtype):
    ones = np.ones(2100, dtype)
    got = einfold.einsum("i,i", da.from_array(ones, 700), ones).compute(scheduler="sync")
    assert got.dtype == dtype
    assert got == np.array(2100).astype(dtype)


@pytest.fixture(scope="module")
def units():
    return pint.UnitRegistry(["meter = [length] = m", "km = 1000 * m", "second = [time] = s"])


def test_units_are_kept(units):
    a, b = draw((3, 4), (4,))
    far, near = units.Quantity(a, "km"), units.Quantity(b, "m")
    for product in (
        einfold.einsum("ij,j", far, near),
        einfold.einsum("ij,j,", far, b, units.Quantity(1.0, "m")),
        einfold.einsum("i(jk),(jk)->i()", far, near, sizes={"j": 2}, order="F")[:, 0],
        einfold.tensordot(einfold.transpose(far), near, (0, 0)),
        einfold.compile("ij,j", far, near)(far, near),
        einfold.vmap(lambda row: (row * near).sum())(far),
    ):
        assert_allclose(product.m_as("m**2"), 1000 * a @ b, rtol=1e-5)
    joined = einfold.concatenate([einfold.take(far, 0, 0), near])
    assert_allclose(joined.m_as("m"), [*(1000 * a[0]), *b], rtol=1e-5)


def test_units_are_never_dropped(units):
    length, time = units.Quantity(np.ones(3), "m"), units.Quantity(np.ones(3), "s")
    with pytest.raises(pint.DimensionalityError):
        einfold.stack([length, time])
    for call in (
        lambda: einfold.einsum("ij->", [length, length]),
        lambda: einfold.einsum("i->i", length, out=np.empty(3)),
        lambda: einfold.compile("i,i", (3,), constants={0: length}),
        lambda: einfold.Program.trace(lambda x: x * length, np.ones(3)),
    ):
        with pytest.raises(einfold.DTypeError, match="such as units"):
            call()
    with pytest.raises(einfold.ArgumentError, match="no rule for windows, semirings"):
        einfold.einsum("i,i", length, time, semiring="max-plus")
    with pytest.raises(einfold.ArgumentError, match="no rule for put"):
        einfold.put_along_axis(length, [0], 1, 0)
