import math
import tracemalloc
from functools import partial

import numpy as np
import pytest

import einfold
from einfold.planner.passes import builder, progress
from einfold.planner.passes.slices import overheads
from einfold.planner.passes.windows import split
from tests import loops
from tests.oracle import DTYPES, LAYOUTS, assert_same, expected, random_array, random_equation

CLIQUE = "ab,ac,ad,bc,bd,cd->"


def with_random_slices(rng, plan):
    """A plan's dict in which any labels are sliced, whether or not that helps."""
    saved = plan.to_dict()
    sizes = dict(zip(saved["labels"], saved["sizes"]))
    labels = [label for label in sizes if rng.random() < 0.5][:4]
    widths = [int(rng.integers(1, sizes[label] + 1)) for label in labels]
    return saved | {"sliced_labels": labels, "slice_widths": widths}


def random_operands(rng, shapes, dtypes):
    return [random_array(rng, shape, rng.choice(dtypes), rng.choice(LAYOUTS)) for shape in shapes]


def test_any_slices_of_any_operands_give_numpys_answer(backend):
    rng = np.random.default_rng(0)
    for _ in range(25 if backend == "cuda" else 150):
        equation, shapes = random_equation(rng, most_terms=2000)
        dtypes = [DTYPES[rng.integers(len(DTYPES))]] if rng.random() < 0.7 else DTYPES[:-1]
        operands = random_operands(rng, shapes, dtypes)
        saved, order = (
            with_random_slices(rng, einfold.plan(equation, *operands)),
            rng.choice(["any", "C", "F"]),
        )
        got = einfold.einsum(equation, *operands, optimize=saved, backend=backend, order=order)
        assert_same(got, expected(equation, *operands), f"{equation} {shapes} {saved}")
        assert order == "any" or np.asarray(got).flags[order]


def test_random_limits_are_met_or_refused(backend):
    rng = np.random.default_rng(1)
    sliced = 0
    for _ in range(12 if backend == "cuda" else 40):
        lengths = (2, 3, 7, 12, 29) if backend != "numpy" else (2, 3, 7, 12)  # Its chunks are slow.
        equation, shapes = random_equation(rng, (2, 5), lengths)
        operands = random_operands(rng, shapes, ["f8", "f8", "i4"])
        limit = int(2 ** rng.uniform(6, 14)) + 4096 * (backend == "cuda")
        try:
            contraction = einfold.compile(equation, *operands, memory_limit=limit, backend=backend)
        except einfold.OutOfMemoryError:
            continue
        assert contraction.plan.peak_bytes <= limit
        assert_same(contraction(*operands), expected(equation, *operands), equation)
        sliced += contraction.plan.slice_count > 1
    assert sliced >= (1 if backend == "cuda" else 8)


@pytest.mark.parametrize("semiring", loops.OPERATIONS)
def test_slices_go_with_windows_and_semirings(backend, semiring):
    rng, sliced = np.random.default_rng(2), 0
    for _ in range(10 if backend == "cuda" else 25):
        case = loops.random_case(rng, most_terms=200)
        operands = [
            abs(random_array(rng, shape))[..., ::-1] if shape else np.float64(2)
            for shape in case.shapes
        ]
        options = case.options | {"semiring": semiring}
        saved = with_random_slices(rng, einfold.plan(case.equation, *operands, **options))
        got = einfold.einsum(case.equation, *operands, optimize=saved, backend=backend, **options)
        np.testing.assert_allclose(got, loops.by_loops(case, operands, semiring), err_msg=str(case))
        plan = einfold.plan(case.equation, *operands, optimize=saved, **options)
        sliced += plan.slice_count > 1 and bool(plan.to_dict()["windows"])
    assert sliced


def test_the_multiply_adds_that_a_plan_reports_are_those_that_run(monkeypatch):
    products = []

    class Counted:
        def __mul__(self, other):
            products.append(1)
            return self

        def __add__(self, other):
            return self

    monkeypatch.setattr(overheads, "CPU", overheads.CPU._replace(per_chunk=0))
    rng, nested = np.random.default_rng(6), 0
    for _ in range(30):
        equation, shapes = random_equation(rng, (3, 6), (2, 3, 5), most_terms=500)
        operands = [np.full(shape, Counted()) for shape in shapes]
        saved = with_random_slices(rng, einfold.plan(equation, *operands))
        contraction = einfold.compile(equation, *operands, optimize=saved)
        products.clear()
        contraction(*operands)
        assert len(products) == contraction.plan.executed_multiply_adds, equation
        nested += len({step["runs"] for step in contraction.plan.steps} - {1}) > 1
    assert nested > 3


@pytest.mark.parametrize("boundary", ["zero", "clamp"])
def test_a_padded_convolution_is_sliced_along_its_windows(backend, boundary):
    rng, options = np.random.default_rng(7), {"sizes": {"y": 40, "x": 19}, "boundary": boundary}
    image, rows, columns = (random_array(rng, shape) for shape in [(40, 37), (5,), (3,)])
    padded = np.pad(image, ((2, 2), (1, 1)), "edge" if boundary == "clamp" else "constant")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (5, 3))[:, ::2]
    contraction = einfold.compile(
        "[y+i-2][2*x+j-1],i,j->yx", image, rows, columns, max_size=60, backend=backend, **options
    )
    assert contraction.plan.steps[0]["result_bytes"] <= 60 * 8
    assert_same(contraction(image, rows, columns), patches @ columns @ rows)


def test_slices_write_to_out_and_to_a_diagonal():
    rng = np.random.default_rng(3)
    a, b, c = (random_array(rng, (12, 12)) for _ in range(3))
    out = np.zeros((12, 24))[::-1, ::2]
    assert einfold.einsum("ij,jk,kl->il", a, b, c, out=out, max_size=30) is out
    assert_same(out, a @ b @ c)
    diagonal = einfold.einsum("ij,jk,ki->ii", a, b, c, max_size=5)
    assert_same(diagonal, np.diag(np.diag(a @ b @ c)))
    want = a @ b @ c
    assert_same(einfold.einsum("ij,jk,kl->il", a, b, c, out=a, max_size=30), want)


def test_python_objects_are_sliced():
    a = np.arange(16).reshape(4, 4).astype(object) * 10**20
    contraction = einfold.compile("ij,jk,ki->", a, a[::-1], a, max_size=2)
    assert contraction.plan.slice_count > 1
    assert contraction(a, a[::-1], a) == np.trace(a @ a[::-1] @ a)


def test_constants_are_sliced_and_never_multiplied_out_past_the_limit(backend):
    rng = np.random.default_rng(4)
    operands = [random_array(rng, (24, 24)) for _ in range(6)]
    contraction = einfold.compile(
        CLIQUE,
        operands[-1],
        constants=dict(enumerate(operands[:-1])),
        max_size=600,
        backend=backend,
    )
    assert max(step["result_bytes"] for step in contraction.plan.steps) <= 600 * 8
    assert contraction(operands[-1]) == np.einsum(CLIQUE, *operands)


def test_a_sum_over_many_slices_keeps_its_digits():
    tenths = np.full(100_000, 0.1, np.float32)
    saved = einfold.plan("i,i->", tenths, tenths).to_dict() | {"sliced_labels": ["i"]}
    total = einfold.einsum("i,i->", tenths, np.ones_like(tenths), optimize=saved)
    assert total == pytest.approx(10_000, rel=1e-5)  # One running sum is off by 1.4e-4.


def test_a_sum_of_logarithms_over_many_slices_keeps_growing():
    large = np.full((100, 100), 1e5, np.float32)
    total = einfold.einsum("ab,bc,ca->", large, large, large, semiring="log", max_size=1)
    assert total == pytest.approx(3e5 + 3 * math.log(100), abs=0.15)  # A last digit is 0.03.


def test_half_precision_is_rounded_once(backend):
    ones = np.ones(3000, np.float16)  # A running sum in float16 would stop at 2048.
    saved = einfold.plan("i,i->", ones, ones).to_dict() | {"sliced_labels": ["i"]}
    assert einfold.einsum("i,i->", ones, ones, optimize=saved, backend=backend) == 3000


def test_an_operand_is_converted_a_chunk_at_a_time():
    large, vector = np.ones((2000, 2000), np.int8), np.ones(2000)
    contraction = einfold.compile("ij,j->i", large, vector, memory_limit="1MiB")
    tracemalloc.start()
    try:
        result = contraction(large, vector)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(result, np.full(2000, 2000.0))
    assert peak <= 1.1 * 2**20


def test_an_out_that_no_step_can_write_counts_against_the_limit():
    a, out = random_array(np.random.default_rng(5), (400, 400)), np.zeros((400, 400), complex)
    contraction, want = einfold.compile("ab,bc->ac", a, a, memory_limit="1MiB"), a @ a
    contraction(a, a, out=out)
    tracemalloc.start()
    try:
        assert contraction(a, a, out=out) is out
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (out == want).all() and peak <= 1.1 * 2**20
    with pytest.raises(einfold.OutOfMemoryError, match="out overlaps an operand"):
        contraction(a, a, out=a)
    assert_same(einfold.einsum("ab,bc->ac", a, a, out=a, memory_limit=1.05 * a.nbytes), want)


def test_progress_counts_slices_up_to_all_of_them():
    calls, operands = [], [np.ones((13, 13))] * 6
    contraction = einfold.compile(
        CLIQUE, *operands, max_size=60, progress=lambda *call: calls.append(call)
    )
    assert contraction(*operands) == 13**4
    done, totals = zip(*calls)
    assert set(totals) == {contraction.plan.slice_count} == {done[-1]}
    assert len(done) > 10 and list(done) == sorted(set(done))


def test_a_plan_without_slices_reports_one():
    calls = []
    assert einfold.einsum("i,i", [1, 2], [3, 4], progress=lambda *call: calls.append(call)) == 11
    for shape in [(2, 3), (2, 3), (0, 3)]:
        einfold.einsum("ij->ji", np.ones(shape), progress=lambda *call: calls.append(call))
    assert calls == [(1, 1)] * 4


@pytest.mark.parametrize("reports", [2, 50], ids=["subtrees", "bands"])
def test_a_long_plan_without_slices_reports_as_it_goes(backend, reports, monkeypatch):
    monkeypatch.setattr(progress, "_REPORTS", reports)
    monkeypatch.setattr(progress, "_LEAST_TERMS", 1)
    monkeypatch.setattr(split, "_LEAST_BAND", 1)
    rng, counts = np.random.default_rng(reports), {True: 0, False: 0}
    for has_windows in [True, False] * (4 if backend == "cuda" else 20):
        if has_windows:
            case, operands, _ = loops.spoiled_case(rng, np.inf)
            equation, options, want = case.equation, case.options, loops.by_loops(case, operands)
        else:
            (equation, shapes), options = random_equation(rng, operands=(2, 6)), {}
            operands = random_operands(rng, shapes, [rng.choice(["f8", "f2", "i4"])])
            want = expected(equation, *operands)
        calls = []
        report = partial(lambda calls, *call: calls.append(call), calls)
        got = einfold.einsum(equation, *operands, progress=report, backend=backend, **options)
        assert_same(got, want, equation)
        done, totals = zip(*calls)
        assert list(done) == sorted(set(done)) and set(totals) == {done[-1]}
        counts[has_windows] += len(calls) > 1
    assert min(counts.values()) > (0 if backend == "cuda" else 4)


def test_reports_take_no_more_memory_than_the_limit(monkeypatch):
    monkeypatch.setattr(progress, "_LEAST_TERMS", 1)
    plan = partial(einfold.plan, "ij,jk,kl->il", *[(300, 300)] * 3, backend="numpy")
    limit = plan().peak_bytes
    monkeypatch.setattr(builder, "_ALIGNMENT", limit)  # So that cutting the tree takes more.
    assert plan(progress=True).peak_bytes > limit
    assert plan(progress=True, memory_limit=limit).peak_bytes <= limit


def test_the_progress_bar_goes_to_standard_error(capsys):
    einfold.einsum(CLIQUE, *[np.ones((5, 5))] * 6, max_size=25, progress=True)
    printed = capsys.readouterr()
    assert not printed.out and "5/5" in printed.err


def test_an_exception_in_the_callback_stops_the_run_and_harms_nothing():
    calls, operands = [], [np.ones((9, 9))] * 6

    def stop_once(done, total):
        calls.append(done)
        if len(calls) == 1:
            raise KeyboardInterrupt

    contraction = einfold.compile(CLIQUE, *operands, max_size=9, progress=stop_once)
    with pytest.raises(KeyboardInterrupt):
        contraction(*operands)
    assert calls == [1]
    assert contraction(*operands) == math.prod([9] * 4)
