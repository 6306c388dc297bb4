import pickle

import numpy as np
import opt_einsum
import pytest

import einfold
from tests.memory import allocations
from tests.oracle import assert_same

A = np.arange(12.0).reshape(3, 4)
B = np.arange(20.0).reshape(4, 5)


def test_long_names_and_any_hashable_labels_work():
    assert_same(einfold.einsum("[row][mid],[mid]k->[row]k", A, B), A @ B)
    assert_same(einfold.einsum(A, ["row", (1, 2)], B, [(1, 2), None], [None, "row"]), (A @ B).T)


def test_there_is_no_cap_on_labels_or_operands(backend):
    turn = np.array([[0, 1], [1, 1]])
    arguments = [x for n in range(80) for x in (turn, [n, n + 1])]
    assert_same(einfold.einsum(*arguments, backend=backend), np.linalg.matrix_power(turn, 80))


@pytest.mark.parametrize("order", ["K", "any", "F"])
def test_a_repeated_output_label_writes_a_diagonal(backend, order):
    options = {"backend": backend, "order": order}
    assert_same(einfold.einsum("i->ii", A[0], **options), np.diag(A[0]))
    want = np.eye(3)[:, None, :] * (A @ B)[:, :, None]
    assert_same(einfold.einsum("ij,jk->iki", A, B, **options), want)
    assert_same(einfold.einsum("ij,jk->iki", A, B, out=np.ones((3, 5, 3)), **options), want)


def test_a_transpose_or_diagonal_is_a_view_unless_a_copy_is_asked_for():
    a = np.zeros((3, 3))
    einfold.einsum("ii->i", a)[...] = 1
    assert_same(a, np.eye(3))
    assert np.shares_memory(einfold.einsum("ij->ji", a, order="F"), a)
    assert not np.shares_memory(einfold.einsum("ij->ji", a, order="C"), a)
    assert einfold.einsum("ij->ji", a, dtype=complex).dtype == complex


def test_a_repeated_call_notices_every_change_in_its_operands():
    a = np.arange(1600.0).reshape(40, 40)
    unaligned = np.ndarray(a.shape, a.dtype, bytearray(b" " + a.tobytes()), offset=1)
    others = [
        a.T,
        a[:30],
        a.astype(int),
        a.astype(">f8"),
        unaligned,
        a.tolist(),
        a.view(np.recarray),
    ]
    for other in [*others, pickle.loads(pickle.dumps(a))]:
        assert_same(einfold.einsum("ij,jk", a, a), a @ a)
        assert_same(einfold.einsum("ij,jk", other, a), np.asarray(other) @ a)
    with pytest.raises(einfold.ShapeError):
        einfold.einsum("ij,jk", a)


def test_a_result_without_axes_is_a_scalar_every_time():
    assert {type(einfold.einsum("ij,ij", A, A)) for _ in range(50)} == {np.float64}


def test_out_may_overlap_an_operand_of_a_large_product(backend):
    a = np.random.default_rng(0).integers(5, size=(300, 300)).astype(float)
    want = a @ a
    assert einfold.einsum("ij,jk->ki", a, a, out=a.T, backend=backend).base is a
    assert_same(a, want)


def test_out_takes_part_in_promotion_as_in_numpy():
    a = np.full(3, 100, np.int8)
    assert einfold.einsum("i,i", a, a, out=np.zeros((), np.int64)) == 30_000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": np.zeros((5, 3))}, einfold.ShapeError, r"out has shape \(5, 3\)"),
        ({"out": np.zeros((3, 5), int)}, einfold.DTypeError, "from float64 to int64"),
        ({"out": np.broadcast_to(0.0, (3, 5))}, einfold.OptionError, "read-only"),
        ({"out": [0]}, einfold.ArgumentError, "not list"),
        ({"order": "Z"}, einfold.OptionError, "order must be one of"),
        ({"backend": ["cpu"]}, einfold.OptionError, "backend must be one of"),
        ({"optimise": True}, einfold.ArgumentError, "unknown option 'optimise'"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        einfold.einsum("ij,jk", A, B, **options)


@pytest.mark.parametrize("options", [{}, {"dtype": float}, {"out": np.zeros(3)}])
def test_an_equation_without_operands_is_named_after_calls_that_had_them(options):
    einfold.einsum("i", A[:, 0], **options)
    with pytest.raises(einfold.ShapeError, match="but 0 were given"):
        einfold.einsum("i", **options)


def test_a_view_keeps_the_metadata_of_its_dtype():
    a = np.ones((2, 3), np.dtype(float, metadata={"unit": "m"}))
    assert [einfold.einsum("ij->ji", a).dtype.metadata for _ in range(3)] == [{"unit": "m"}] * 3


def test_a_ragged_operand_is_named():
    with pytest.raises(einfold.ShapeError, match="operand 1 is not an array"):
        einfold.einsum("ij,jk", A, [[1], [2, 3]])


@pytest.mark.parametrize(("equation", "count"), [("i,j,k->ijk", 3), ("i->iii", 1)])
def test_a_result_that_could_never_fit_is_refused_at_once(backend, equation, count):
    with pytest.raises(einfold.OutOfMemoryError, match=r"the result needs 7\.1 PiB"):
        einfold.einsum(equation, *[np.ones(10**5)] * count, backend=backend)


@pytest.mark.parametrize("axes", [0, 1, 2, ([0], [2]), (1, 1), ([-1, 0], [0, 2]), ((), ())])
def test_tensordot_agrees_with_numpy(axes):
    a, b = np.arange(18.0).reshape(2, 3, 3), np.arange(18.0).reshape(3, 3, 2)
    assert_same(einfold.tensordot(a, b, axes), np.tensordot(a, b, axes))


@pytest.mark.parametrize("axes", [1, 3, -1, ([0, 0], [0, 1]), ([5], [0]), ([0], [0, 1])])
def test_tensordot_neither_broadcasts_nor_takes_bad_axes(axes):
    with pytest.raises(einfold.ShapeError):
        einfold.tensordot(np.ones((4, 1)), B, axes)


def test_transpose_agrees_with_numpy():
    a = np.arange(24).reshape(2, 3, 4)
    for axes in (None, (1, -1, 0)):
        assert_same(einfold.transpose(a, axes), np.transpose(a, axes))
    with pytest.raises(einfold.ShapeError, match="all 3 axes"):
        einfold.transpose(a, (0, 1))


def test_opt_einsum_can_use_einfold_as_its_backend():
    assert_same(opt_einsum.contract("ij,jk,lk->li", A, B, B, backend="einfold"), (A @ B @ B.T).T)


def test_a_repeated_call_with_out_notices_overlap_and_read_only_memory():
    a, out = np.arange(1600.0).reshape(40, 40), np.empty((40, 40))
    want = a @ a
    for _ in range(3):
        assert einfold.einsum("ij,jk", a, a, out=out) is out
    assert_same(out, want)
    assert_same(einfold.einsum("ij,jk", a, a, out=a), want)
    out.flags.writeable = False
    with pytest.raises(einfold.OptionError, match="read-only"):
        einfold.einsum("ij,jk", a, a, out=out)


def test_repeated_calls_of_different_meaning_are_never_confused():
    a = np.arange(1600.0).reshape(40, 40)
    calls = [
        ((a, [0, 1], a, [1, 2]), {}),
        ((a, [0, 1], a, [1, 2], [2, 0]), {}),
        ((a, [0, 1], a, [2, 1]), {}),
        ((a, [0, 1], [1, 0]), {}),
        ((a, [0, 0], [0]), {}),
        (("ij,jk", a, a), {}),
        (("ij,jk", a, a), {"dtype": complex}),
        (("ij->", a), {}),
    ]
    for arguments, options in calls * 3:
        assert_same(
            einfold.einsum(*arguments, **options), np.asarray(np.einsum(*arguments, **options))
        )


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_overlapping_windows_are_converted_without_unfolding(backend, two_cores):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(3000, dtype="f4"), 1000)
    taps = np.arange(1000.0)
    assert_same(einfold.einsum("ij,j", windows, taps, backend=backend), windows @ taps)
    assert einfold.plan("ij,j", windows, taps, backend=backend).peak_bytes < windows.nbytes / 10


def test_a_view_keeps_its_byte_order_and_a_transpose_its_mask():
    swapped = A.astype(A.dtype.newbyteorder())
    assert np.shares_memory(einfold.einsum("ij->ji", swapped), swapped)
    assert einfold.transpose(np.ma.array(A, mask=A > 3)).count() == 4


def test_overflow_in_a_cast_is_as_silent_as_in_numpy():
    out = np.zeros((), "f4")
    assert einfold.einsum("i,i", [1e200], [1.0], out=out, casting="same_kind") == np.inf


@pytest.mark.parametrize(
    ("equation", "make"),
    [
        ("ij,j->i", lambda a: (a.astype("f4"), np.arange(4))),
        ("ij,j->i", lambda a: (np.asfortranarray(a, "i2")[::-1], a[0])),
        ("ij,->ij", lambda a: (a, float(a[1, 1]))),
        ("ij,->ij", lambda a: (a, int(a[1, 1]))),
        ("ij,->ij", lambda a: (a.astype("f4"), np.float32(a[1, 1]))),
        ("ij->ji", lambda a: (a,)),
        ("ii->i", lambda a: (a[:, :3],)),
    ],
)
def test_repeated_calls_with_casts_numbers_and_views_follow_their_operands(equation, make):
    for step in range(50):
        operands = make(np.arange(12.0).reshape(3, 4) + step)
        got, want = einfold.einsum(equation, *operands), np.einsum(equation, *operands)
        assert got.dtype == want.dtype
        assert np.array_equal(got, want)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_an_unoptimized_call_keeps_its_order_in_little_memory(backend):
    rng = np.random.default_rng(0)
    x, w = rng.random((3000, 80)), rng.random(3000)  # The written order makes 3000 x 80 x 80.
    einfold.release_memory()
    with allocations() as traced:
        got = einfold.einsum("ni,n,nj,n->ij", x, w, x, w, optimize=False, backend=backend)
    np.testing.assert_allclose(got, (x.T * w * w) @ x)
    assert traced.peak < 24 * 2**20


@pytest.mark.parametrize(
    "axes",
    [5_000_000, 10**5000, [range(10**5)] * 2, [["x"] * 10**5] * 2],
    ids=["count", "digits", "range", "text"],
)
def test_huge_axes_give_a_short_message(axes):
    with pytest.raises(einfold.EinfoldError, match="axes") as caught:
        einfold.tensordot(np.ones(2), np.ones(2), axes)
    assert len(str(caught.value)) < 200


HUGE = "a" * 50_000


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((HUGE, A), {}, "needs 50000 axes"),
        ((A, [0, HUGE], A, [HUGE, 1]), {}, "size 3 in operand 1"),
        (("ij", A), {"dtype": HUGE}, "is not a dtype"),
        (("ij", A), {HUGE: 1}, "unknown option"),
        (("ij,ij", A, A), {"optimize": [(0,) * 50_000]}, "entry 0 of the path"),
    ],
)
def test_an_error_names_its_cause_without_repeating_a_huge_argument(arguments, options, cause):
    with pytest.raises(einfold.EinfoldError, match=cause) as caught:
        einfold.einsum(*arguments, **options)
    assert len(repr(caught.value)) < 2100
