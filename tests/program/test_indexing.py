import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einfold
from tests.oracle import DTYPES, LAYOUTS, random_array
from tests.program.cases import add_by_loop, put_by_loop

A = np.arange(12.0).reshape(3, 4)
AT_INDICES = {
    "take": lambda a, at, **how: einfold.take(a, at, 0, **how),
    "take_along_axis": lambda a, at, **how: einfold.take_along_axis(a, at, 0, **how),
    "put_along_axis": lambda a, at, **how: einfold.put_along_axis(a, at, 9, 0, **how),
    "scatter_add": lambda a, at, **how: einfold.scatter_add(a, at, 9, 0, **how),
}


def same(got, expected):
    assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_repeated_negative_and_empty_indices_agree_with_loops(dtype, on_device):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for _ in range(6):
        shape = rng.integers(1, 4, rng.integers(1, 4))
        axis = int(rng.integers(-len(shape), len(shape)))
        lengths = [rng.choice([1, n, n]) if n > 1 else rng.integers(1, 3) for n in shape]
        lengths[axis] = rng.choice([0, 1, 7, 7])
        at = rng.integers(-shape[axis], shape[axis], lengths, rng.choice(["i1", "i4", "i8"]))
        a = random_array(rng, tuple(shape), dtype, rng.choice(LAYOUTS[:6]))
        picked, before = np.take_along_axis(a, at, axis), a.copy()
        values = random_array(rng, picked.shape, dtype)
        same(on_device(einfold.take, a, at, axis), np.take(a, at, axis))
        same(on_device(einfold.take_along_axis, a, at, axis), picked)
        same(
            on_device(einfold.put_along_axis, a, at, values, axis), put_by_loop(a, at, values, axis)
        )
        same(on_device(einfold.scatter_add, a, at, values, axis), add_by_loop(a, at, values, axis))
        same(a, before)


def test_an_empty_result_costs_nothing_however_long_its_other_axes():
    at = np.empty((0, 2**50), np.int8)
    assert einfold.take_along_axis(at, at, 0).shape == at.shape


def test_the_last_of_many_repeats_wins_and_all_of_them_add(on_device):
    at, values = np.arange(200_000) % 3, np.arange(200_000)
    same(
        on_device(einfold.put_along_axis, np.zeros(4, int), at, values, 0),
        [199998, 199999, 199997, 0],
    )
    ones = np.ones(6000, np.float16)  # Adding in float16 would stall at 2,048.
    assert on_device(einfold.scatter_add, ones[:1] * 0, at[:6000] * 0, ones, 0) == 6000


@pytest.mark.parametrize("name", AT_INDICES)
@pytest.mark.parametrize("index", [3, -4, np.uint64(2**64 - 1), np.int64(-(2**63))])
def test_an_index_out_of_range_is_an_error_unless_clipped_or_wrapped(name, index, on_device):
    function, a, at = AT_INDICES[name], np.arange(3.0), np.array([index])
    with pytest.raises(einfold.IndexingError, match=f"index {index} is out of range .* length 3"):
        on_device(function, a, at)
    for mode, meant in (("clip", 2 * int(index > 0)), ("wrap", int(index) % 3)):
        got = on_device(lambda a, at, mode=mode: function(a, at, mode=mode), a, at)
        same(got, function(a, np.array([meant])))


def test_clipping_still_counts_negative_indices_from_the_end(on_device):
    at = np.array([-1, -200 % 256 - 128, 100], np.int8)
    same(on_device(lambda *x: einfold.take(*x, mode="clip"), np.arange(50), at), [49, 0, 49])
    same(on_device(lambda *x: einfold.take(*x, mode="clip"), np.arange(300), at), [299, 228, 100])
    with pytest.raises(IndexError, match="length 0"):
        on_device(lambda *x: einfold.take(*x, mode="clip"), np.arange(0), at)


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("take", (A, 5), {}),
        ("take", (A, [[0, -1]]), {"axis": -1}),
        ("take", (A, []), {"axis": 0}),
        ("take", (A, [True, False], 1), {}),
        ("take", (A[:0], [1], 1), {}),
        ("take_along_axis", (A, np.array([11, 0]), None), {}),
        ("concatenate", ([A, A.astype(int)[:1]],), {}),
        ("concatenate", ((A, A[0]),), {"axis": None}),
        ("concatenate", (A,), {"dtype": np.float32}),
        ("concatenate", ([A, A[:, :0]], -1), {}),
        ("stack", ([A, A * 1j], -1), {}),
        ("stack", (A,), {"axis": 1}),
        ("split", (A, 2), {"axis": 1}),
        ("split", (A, [2, 1, 9, -1]), {}),
        ("split", (A, []), {}),
    ],
)
def test_they_take_numpys_arguments_and_return_new_arrays(name, arguments, keywords, on_device):
    got = on_device(lambda *given: getattr(einfold, name)(*given, **keywords), *arguments)
    expected = getattr(np, name)(*arguments, **keywords)
    assert type(got) is type(expected) or not np.ndim(expected)
    for ours, theirs in zip(
        *((x if name == "split" else [x]) for x in (got, expected)), strict=True
    ):
        same(ours, theirs)
        assert not np.shares_memory(ours, A)


def test_lists_numbers_other_dtypes_and_out_work_as_in_numpy():
    same(einfold.stack([1.5, 2]), [1.5, 2])
    same(einfold.take(7, [0, 0]), [7, 7])
    same(einfold.concatenate([["a"], ["bcd"]]), ["a", "bcd"])
    same(einfold.take(np.array([None, "x"]), [1]), np.array(["x"], object))
    assert einfold.take(np.array([None, "x"]), 1) == "x"
    same(einfold.take(A.astype(">f8"), [1]).astype(float), [1.0])
    same(einfold.put_along_axis(A, np.array([5]), -1, None), np.where(A == 5, -1, A))
    same(einfold.scatter_add(np.zeros(2, "u1"), [0, 0], 200, 0), np.array([144, 0], "u1"))
    out = np.empty((2, 3, 4), np.float32)
    assert einfold.stack([A, A], out=out) is out
    same(out[1], A.astype(np.float32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: einfold.take(A, [0.5]), IndexError, "must be integers, not float64"),
        (lambda: einfold.take(A, [0], 2), IndexError, "axis 2 is out of range"),
        (lambda: einfold.take(A, [0], 1.0), TypeError, "in integers"),
        (lambda: einfold.take(A, [0], [0]), TypeError, "single values"),
        (lambda: einfold.take(A, [0], mode="fill"), ValueError, "mode must be"),
        (lambda: einfold.take(A, [0], out=np.empty(2)), ValueError, "out has shape"),
        (lambda: einfold.take_along_axis(A, [0], 0), ValueError, "as many axes"),
        (lambda: einfold.put_along_axis(A, [[0]], [1, 2], 0), ValueError, "broadcast"),
        (lambda: einfold.put_along_axis(A, [[0]], 1j, 0), TypeError, "complex128 values"),
        (lambda: einfold.scatter_add([1], [0], 0.5, 0), TypeError, "values cannot be cast"),
        (lambda: einfold.put_along_axis(np.ones(1, "u1"), [0], 300, 0), TypeError, "cannot hold"),
        (lambda: einfold.concatenate([]), ValueError, "at least one"),
        (lambda: einfold.concatenate([A, A.T]), ValueError, r"array 1 has shape \(4, 3\)"),
        (lambda: einfold.concatenate([1, 2]), ValueError, "0 axes"),
        (lambda: einfold.concatenate([A], dtype=int), TypeError, "cannot be cast"),
        (lambda: einfold.stack([A, A[0]]), ValueError, "array 1 has shape"),
        (lambda: einfold.stack(x for x in A), TypeError, "a sequence"),
        (lambda: einfold.split(A, 2), ValueError, "no 2 equal parts"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, einfold.EinfoldError)
