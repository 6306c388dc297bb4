import functools

import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from torch.nn import functional

import einfold
from einfold.planner import reference
from einfold.planner.passes import builder
from einfold.planner.passes.windows import split
from tests import loops
from tests.loops import OPERATIONS, Case, Index, by_loops, random_case, spoiled_case
from tests.oracle import LAYOUTS, random_array


def check(case, operands, want, **options):
    got = einfold.einsum(case.equation, *operands, **(case.options | options))
    assert np.shape(got) == want.shape
    np.testing.assert_allclose(got, want, 1e-6, 1e-12, err_msg=f"{case.equation} {case.options}")


@pytest.mark.parametrize("semiring", OPERATIONS)
def test_random_windows_agree_with_nested_loops(backend, semiring):
    rng = np.random.default_rng(len(semiring))
    for _ in range(120 if semiring == "sum-product" else 20):
        case = random_case(rng, most_terms=400)
        dtype = rng.choice(["f8", "f4", "c16", "i4", "?"]) if semiring == "sum-product" else "f8"
        operands = [random_array(rng, shape, dtype, rng.choice(LAYOUTS)) for shape in case.shapes]
        if semiring == "max-times":
            operands = [np.asarray(abs(operand)) for operand in operands]
        options = {"order": rng.choice(["K", "any", "F"]), "optimize": rng.random() < 0.7}
        want = by_loops(case, operands, semiring)
        check(case, operands, want, semiring=semiring, backend=backend, **options)


def test_cutting_off_edges_and_unfolding_in_blocks_changes_no_answer(backend, monkeypatch):
    for name in ("_LEAST_ELEMENTS_SPARED", "_LEAST_RUN", "_LEAST_INTERIOR_SHARE"):
        monkeypatch.setattr(split, name, 0.1)
    monkeypatch.setattr(builder, "_ELEMENTS_WORTH_A_KERNEL", 4)
    monkeypatch.setattr(reference, "_ELEMENTS_UNFOLDED", 4)
    rng, plans = np.random.default_rng(11), ""
    for _ in range(60):
        case = random_case(rng, (2, 3, 9), most_terms=400)
        operands = [random_array(rng, shape) for shape in case.shapes]
        check(case, operands, by_loops(case, operands), backend=backend)
        plans += str(einfold.plan(case.equation, *operands, backend=backend, **case.options))
    assert plans.count(" regions") > 5  # Or the thresholds above no longer cut anything.


def test_normalize_divides_by_the_contraction_of_ones(backend):
    rng, checked = np.random.default_rng(12), 0
    while checked < 40:
        case = random_case(rng, most_terms=300)._replace(clamped=set())
        windowed = [any(axis.offset is not None for axis in term) for term in case.terms]
        if sum(windowed) == 1:
            operands = [random_array(rng, shape) for shape in case.shapes]
            ones = [np.ones_like(x) if is_it else x for x, is_it in zip(operands, windowed)]
            sums, weights = by_loops(case, operands), by_loops(case, ones)
            want = np.divide(sums, weights, out=np.zeros_like(sums), where=weights != 0)
            check(case, operands, want, boundary="normalize", backend=backend)
            checked += 1


def test_normalize_takes_constants_and_out_and_sums_halves_past_their_range(backend):
    image, taps = np.full((2, 40), 60_000, "f2"), np.ones(9, "f2")
    options = {"sizes": {"x": 40}, "boundary": "normalize", "backend": backend}
    blur = einfold.compile("...[x+k-4],k->...x", image, constants={1: taps}, **options)
    taps[...] = 0
    out = np.zeros_like(image)
    assert blur(image).dtype == "f2"
    assert blur(image, out=out) is out
    assert np.array_equal(out, image)


@pytest.mark.parametrize("semiring", ["sum-product", "max-plus"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_term_that_is_left_out_spoils_nothing(backend, semiring, value, is_transposed):
    window, x, k = (
        Index({"x": 2, "k": 1}, -1, 11),
        Index({"x": 1}, None, 6),
        Index({"k": 1}, None, 4),
    )
    read, written = (x, window) if is_transposed else (window, x)
    case = Case([[read], [k]], [written], {"x": 6, "k": 4}, set())
    for spoiled in (0, 1):
        for place in (0, -1):
            operands = [np.ones(shape) for shape in case.shapes]
            operands[spoiled][place] = value
            want = by_loops(case, operands, semiring)
            check(case, operands, want, semiring=semiring, backend=backend)


@pytest.mark.parametrize(
    ("semiring", "dtype", "value"),
    [
        ("sum-product", "f8", np.inf),
        ("sum-product", "c8", np.nan),
        ("max-plus", "f4", np.inf),
        ("min-plus", "f8", -np.inf),
        ("max-times", "f8", np.inf),
        ("log", "f8", np.inf),
    ],
)
def test_a_term_stays_left_out_through_later_steps_in_any_order(backend, semiring, dtype, value):
    rng = np.random.default_rng(len(semiring))
    for _ in range(8 if backend == "cuda" else 40):
        case, operands, path = spoiled_case(rng, value, dtype)
        want = by_loops(case, operands, semiring)
        check(case, operands, want, semiring=semiring, backend=backend, optimize=path)


@pytest.mark.parametrize(
    ("equation", "shapes", "sizes", "places"),
    [
        ("[x+k-3],k,->x", [(3,), (2,)], {"x": 7}, [2, 3, 4, 5]),
        ("[x+y-2],,->xy", [(2,), ()], {"x": 2, "y": 3}, [2, 4, 5]),
        ("[x+3*k-4],k,->x", [(2,), (2,)], {"x": 7}, [1, 2, 4, 5]),
        ("x,k,->[x+k+1]", [(4,), (3,)], {"x+k+1": 8}, [1, 2, 3, 4, 5, 6]),
        ("x,k,->[2*x+3*k]", [(7,), (7,)], {}, [0, *range(2, 29), 30]),
    ],
    ids=["edges", "a band", "gaps", "written", "written with gaps"],
)
@pytest.mark.parametrize("way", ["plain", "constants", "objects"])
def test_only_elements_with_a_term_meet_infinity(backend, equation, shapes, sizes, places, way):
    a, b, last = (np.ones(shape, "O" if way == "objects" else "f8") for shape in (*shapes, ()))
    last[...] = np.inf
    options = {"sizes": sizes, "backend": backend, "optimize": [(0, 1), (0, 1)]}
    if way == "constants":
        got = einfold.compile(equation, last, constants={0: a, 1: b}, **options)(last)
    else:
        got = einfold.einsum(equation, a, b, last, **options)
    assert got.ravel().tolist() == [np.inf if at in places else 0 for at in range(got.size)]


def test_a_program_keeps_a_term_out_when_it_shares_steps_or_takes_a_derivative():
    def smoothed(signal, taps, scale):
        equation, path = "[x+k-3],k,x->x", [(0, 1), (0, 1)]
        return einfold.einsum(equation, signal, taps, scale, optimize=path)

    arrays = np.ones(3), np.ones(2), np.full(7, np.inf)
    want = [0, 0, np.inf, np.inf, np.inf, np.inf, 0]
    both = einfold.Program.trace(
        lambda a, b, c: (smoothed(a, b, c), smoothed(a, b, 2 * c)), *arrays
    )
    assert [each.tolist() for each in both(*arrays)] == [want, want]
    value, tangent = einfold.jvp(smoothed, arrays, tuple(map(np.ones_like, arrays)))
    assert value.tolist() == tangent.tolist() == want


def test_a_filter_whose_edges_have_no_term_stays_separable():
    shapes, sizes = [(100, 100), (9,), (9,)], {"y": 140, "x": 140}
    plan = einfold.plan("[y+i-20][x+j-20],i,j->yx", *shapes, sizes=sizes)
    assert plan.multiply_adds == 140 * 100 * 9 + 140 * 140 * 9


def test_constants_and_slices_go_with_windows(backend):
    rng = np.random.default_rng(13)
    x, w, v = rng.random((16, 8, 50)), rng.random((8, 8, 3)), rng.random((8, 8, 5))
    tensors = [torch.from_numpy(array) for array in (x, w, v)]
    want = functional.conv1d(tensors[0], tensors[1], padding=1).numpy()
    want = np.einsum("box,po->bpx", want, v.sum(2))
    equation, options = "bc[x+k-1],ock,poj->bpx", {"sizes": {"x": 50}, "backend": backend}
    folded = einfold.compile(equation, x, constants={1: w, 2: v}, **options)
    np.testing.assert_allclose(folded(x), want)
    sliced = einfold.compile(equation, x, w, v, max_size=1000, optimize=False, **options)
    assert sliced.plan.slice_count > 1
    np.testing.assert_allclose(sliced(x, w, v), want)


def test_an_axis_of_length_one_broadcasts_to_a_given_size(backend):
    got = einfold.einsum(
        "[x+k],k,xc->xc", [1, 2, 3], [1, 1], [[5]], sizes={"x": 2, "c": 2}, backend=backend
    )
    assert got.tolist() == [[15, 15], [25, 25]]


def test_objects_take_windows():
    values = np.array([10**30, 2, 3], object)
    got = einfold.einsum("x,k->[x+k]", values, np.array([1, 1], object))
    assert got.tolist() == [10**30, 10**30 + 2, 5, 3]


LAYERS = {
    "strided": ("bc[2*y+i][2*x+j],ocij->boyx", {}, {"stride": 2}),
    "dilated": ("bc[y+3*i][x+2*j],ocij->boyx", {}, {"dilation": (3, 2)}),
    "padded": ("bc[y+i-1][x+j-2],ocij->boyx", {"y": 17, "x": 21}, {"padding": (1, 2)}),
}


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("layer", LAYERS)
def test_convolution_layers_agree_with_pytorch(backend, layer, dtype):
    rng, (equation, sizes, arguments) = np.random.default_rng(14), LAYERS[layer]
    x, w = random_array(rng, (2, 5, 17, 20), dtype), random_array(rng, (24, 5, 3, 4), dtype)
    want = functional.conv2d(torch.tensor(x).float(), torch.tensor(w).float(), **arguments)
    assert np.array_equal(einfold.einsum(equation, x, w, sizes=sizes, backend=backend), want)


def test_grouped_transposed_and_pooling_layers_agree_with_pytorch(backend):
    rng = np.random.default_rng(15)
    x, w = random_array(rng, (2, 3, 4, 9, 9)), random_array(rng, (3, 5, 4, 3, 3))
    flat = torch.tensor(x).flatten(1, 2)

    def einsum(*arguments, **options):
        return torch.tensor(einfold.einsum(*arguments, backend=backend, **options)).flatten(1, 2)

    grouped = functional.conv2d(flat, torch.tensor(w).flatten(0, 1), groups=3)
    assert torch.equal(einsum("bgc[y+i][x+j],gocij->bgoyx", x, w), grouped)
    weights = torch.tensor(w).transpose(1, 2).flatten(0, 1)
    transposed = functional.conv_transpose2d(flat, weights, None, 2, 1, 1, 3, (1, 3))
    sizes = {"2*y+i-1": 18, "[3*j + 2*x - 1]": 22}
    got = einsum("bgcyx,gocij->bgo[2*y+i-1][2*x+3*j-1]", x, w, sizes=sizes)
    assert torch.equal(got, transposed)
    sizes = {"y": 5, "x": 5, "i": 3, "j": 3}
    pooled = einsum("bgc[2*y+i-1][2*x+j-1]->bgcyx", x, sizes=sizes, semiring="max-plus")
    assert torch.equal(pooled, functional.max_pool2d(flat, 3, 2, 1))


def test_filters_agree_with_scipy(backend):
    rng = np.random.default_rng(16)
    volume, taps = random_array(rng, (6, 300, 320)), [random_array(rng, n) for n in (3, 7, 5)]
    want = volume
    for axis, mode in enumerate(("nearest", "constant", "nearest")):
        want = ndimage.correlate1d(want, taps[axis], axis, mode=mode)
    options = {"sizes": dict(zip("zyx", volume.shape)), "boundary": {"z": "clamp", "j": "clamp"}}
    equation = "[z+h-1][y+i-3][x+j-2],h,i,j->zyx"
    assert np.array_equal(einfold.einsum(equation, volume, *taps, backend=backend, **options), want)
    full = einfold.einsum("yx,i,j->[y+i][x+j]", volume[0], *taps[1:], backend=backend)
    assert np.array_equal(full, signal.convolve2d(volume[0], np.outer(*taps[1:])))
    dilated = einfold.einsum(
        "[4][y+i-4][x+j-4]->yx",
        volume,
        sizes={"y": 300, "x": 320, "i": 9, "j": 9},
        semiring="max-plus",
        backend=backend,
    )
    assert np.array_equal(dilated, ndimage.maximum_filter(volume[4], 9))


@pytest.mark.gpu
@pytest.mark.parametrize("boundary", ["zero", "clamp", "normalize"])
def test_cupy_operands_give_what_numpy_operands_do(boundary):
    import cupy

    rng = np.random.default_rng(17)
    image, taps = rng.random((300, 500)), rng.random(5)
    equation, options = "[y+i-7][x+j-2],i,j->yx", {"sizes": {"y": 300, "x": 500}}
    want = einfold.einsum(equation, image, taps, taps, boundary=boundary, **options)
    operands = list(map(cupy.asarray, (image, taps, taps)))
    for _ in range(3):
        got = einfold.einsum(equation, *operands, boundary=boundary, **options)
        np.testing.assert_allclose(got.get(), want)


@pytest.mark.parametrize("count", [2, 24, 66])
def test_filters_in_a_row_cost_what_applying_them_in_turn_does(count):
    rng = np.random.default_rng(count)
    signal, filters = rng.random(200), rng.random((count, 3))
    taps = [f"k{n}" for n in range(count)]
    equation = f"{','.join(f'[{k}]' for k in taps)},[x+{'+'.join(taps)}]->x"
    contraction = einfold.compile(equation, *filters, signal)
    want = functools.reduce(lambda x, each: np.correlate(x, each), filters, signal)
    np.testing.assert_allclose(contraction(*filters, signal), want)
    assert contraction.plan.multiply_adds <= count * 3 * 200


@pytest.mark.parametrize("boundary", ["zero", "clamp"])
def test_filters_in_a_row_in_any_order_with_padding_and_slices(backend, boundary):
    rng, chained = np.random.default_rng(0), 0
    for _ in range(6 if backend == "cuda" else 25):
        sizes = dict(zip("xijk", (int(rng.integers(4, 9)), 3, 2, 3)))
        times = {label: int(rng.choice([1, 1, 1, 2, -1])) for label in sizes}
        window = loops.Index(times, int(rng.integers(-6, 4)), int(rng.integers(2, 20)))
        x, *taps = (loops.Index({label: 1}, None, size) for label, size in sizes.items())
        terms = [[window], *([each] for each in taps), *[[window]] * (rng.random() < 0.3)]
        case = loops.Case(terms, [x], sizes, set(sizes) if boundary == "clamp" else set())
        operands = [random_array(rng, shape) for shape in case.shapes]
        operands[rng.integers(1, 4)][0] = rng.choice([1, np.inf])
        operands = [abs(each) + 1 for each in operands]
        path = [tuple(rng.choice(n, 2, replace=False)) for n in range(len(terms), 1, -1)]
        plan = einfold.plan(case.equation, *operands, optimize=path, **case.options)
        width = int(rng.integers(1, 9))
        saved = plan.to_dict() | {"sliced_labels": ["x"], "slice_widths": [width]}
        got = einfold.einsum(
            case.equation, *operands, optimize=saved, backend=backend, **case.options
        )
        np.testing.assert_allclose(got, loops.by_loops(case, operands), err_msg=str(case))
        chained += any("'" in label for label in saved["labels"])
    assert chained


def test_filters_in_a_row_into_a_window_of_the_output_cost_as_little():
    signal, *filters = (np.random.default_rng(n).random(3 if n else 200) for n in range(25))
    taps = [f"k{n}" for n in range(24)]
    equation = f"x,{','.join(f'[{k}]' for k in taps)}->[x+{'+'.join(taps)}]"
    contraction = einfold.compile(equation, signal, *filters)
    assert contraction.plan.multiply_adds <= 24 * 3 * 250
    want = functools.reduce(np.convolve, filters, signal)
    np.testing.assert_allclose(contraction(signal, *filters), want)


def test_a_window_of_the_output_is_closed_in_stages_in_any_order(backend):
    rng, staged = np.random.default_rng(0), 0
    for _ in range(6 if backend == "cuda" else 20):
        sizes = dict(zip("xijkb", (int(rng.integers(3, 7)), 3, 2, 3, 2)))

        def window(labels):
            times = {label: int(rng.choice([1, 1, 1, 1, 2, -1])) for label in labels}
            return loops.Index(times, int(rng.integers(-4, 4)), int(rng.integers(2, 16)))

        *axes, batch = (loops.Index({label: 1}, None, size) for label, size in sizes.items())
        terms, output = [[axes[0], batch], *([each] for each in axes[1:])], [window("xijk"), batch]
        if rng.random() < 0.4:
            terms.append([window(rng.choice(list("xijk"), rng.integers(1, 4), False))])
        clamped = set("xijk") if rng.random() < 0.3 else set()
        case = loops.Case(terms, output, sizes, clamped)
        operands = [abs(random_array(rng, shape)) + 1 for shape in case.shapes]
        operands[rng.integers(1, 4)][0] = rng.choice([1, np.inf])
        path = [tuple(rng.choice(n, 2, replace=False)) for n in range(len(terms), 1, -1)]
        saved = einfold.plan(case.equation, *operands, optimize=path, **case.options).to_dict()
        saved |= {"sliced_labels": ["b"], "slice_widths": [1]} if rng.random() < 0.5 else {}
        got = einfold.einsum(
            case.equation, *operands, optimize=saved, backend=backend, **case.options
        )
        np.testing.assert_allclose(got, loops.by_loops(case, operands), err_msg=str(case))
        staged += any("'" in label for label in saved["labels"])
    assert staged
