import pytest

import einfold


def shape(equation, *shapes, **options):
    return tuple(einfold.plan(equation, *shapes, **options).to_dict()["output"]["shape"])


@pytest.mark.parametrize(
    ("equation", "shapes", "sizes", "result"),
    [
        ("[x+k],k->x", [(10,), (3,)], {}, (8,)),
        ("[2*x+3*k+1],k->x", [(20,), (3,)], {}, (7,)),
        ("[x-k+2],k->x", [(10,), (3,)], {}, (8,)),
        ("[9-2*x]->x", [(10,)], {}, (5,)),
        ("[x+k],[x+l],k,l->x", [(10,), (10,), (3,), (5,)], {}, (6,)),
        ("[x+k][y+x],k->xy", [(6, 9), (3,)], {}, (4, 6)),
        ("[x+k]->xk", [(10,)], {"k": 4}, (7, 4)),
        ("[x+k],k->x", [(10,), (1,)], {}, (10,)),
        ("[2]j->j", [(3, 4)], {}, (4,)),
        ("x,k->[2*x+k-1]", [(5,), (3,)], {}, (10,)),
        ("x,k->[2*x+k-1]", [(5,), (3,)], {"k+2*x-1": 4}, (4,)),
        ("[x+k],k,x->x", [(5,), (2,), (1,)], {"x": 4}, (4,)),
        ("x,k->[x+k]", [(0,), (3,)], {}, (0,)),
        ("i->i[long]", [(2,)], {"long": 3, "i": 2}, (2, 3)),
    ],
)
def test_sizes_that_no_axis_fixes_are_worked_out(equation, shapes, sizes, result):
    assert shape(equation, *shapes, sizes=sizes) == result


@pytest.mark.parametrize(
    ("equation", "shapes", "cause", "pointed"),
    [
        ("k,[x+k-1]->x", [(3,), (10,)], "label 'x' has no largest size", "[x+k-1]"),
        ("k,[x+k]->x", [(3,), (1,)], "label 'x' has no largest size", "[x+k]"),
        ("[x+0][x+k][k+0]->xk", [(3, 3, 3)], "label 'x' has no largest size", "[x+k]"),
        ("i[x+k]->x", [(2, 10)], "labels 'x' and 'k'", "[x+k]"),
        ("ij,j->ik", [(2, 3), (3,)], "output label 'k' is in no operand", "k"),
        ("x->[x+k]", [(2,)], "output label 'k' is in no operand", "[x+k]"),
    ],
)
def test_a_size_that_cannot_be_worked_out_is_pointed_at(equation, shapes, cause, pointed):
    with pytest.raises(ValueError, match=cause) as raised:
        einfold.plan(equation, *shapes)
    _, excerpt, pointer = str(raised.value).splitlines()
    assert excerpt[pointer.index("^") :].startswith(pointed)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"sizes": {"k": 4}}, einfold.ShapeError, "'k' size 4, but it has 3"),
        ({"sizes": {"z": 4}}, einfold.OptionError, "names 'z'"),
        ({"sizes": {"x+k": 4}}, einfold.OptionError, "nor a window of the output"),
        ({"sizes": {"x": -1}}, einfold.OptionError, "not a length"),
        ({"sizes": {"x": 2.5}}, einfold.OptionError, "not a length"),
        ({"sizes": {"x": 2**62}}, einfold.ShapeError, "reaches past"),
        ({"sizes": [4]}, einfold.ArgumentError, "must map labels"),
        ({"boundary": "wrap"}, einfold.OptionError, "not 'wrap'"),
        ({"boundary": {"x": "normalize"}}, einfold.OptionError, "'zero' or 'clamp'"),
        ({"boundary": {"c": "clamp"}}, einfold.OptionError, "in no window"),
        ({"boundary": {"x": "clamp", "k": "zero"}}, einfold.OptionError, "both"),
        ({"boundary": "normalize", "semiring": "log"}, einfold.OptionError, "needs 'sum-product'"),
        ({"boundary": "normalize", "dtypes": "i8"}, einfold.DTypeError, "takes floats"),
    ],
)
def test_a_bad_option_is_named(options, error, cause):
    with pytest.raises(error, match=cause):
        einfold.plan("c[x+k],k->cx", (2, 10), (3,), **options)


def test_normalize_needs_exactly_one_operand_with_windows():
    with pytest.raises(einfold.OptionError, match="not 2"):
        einfold.plan("[x+1],[x+2]->x", (5,), (5,), boundary="normalize")


@pytest.mark.parametrize("boundary", ["zero", "clamp", "normalize"])
@pytest.mark.parametrize("taps", [3, 15])
def test_a_separable_filter_costs_the_sum_of_its_tap_counts(boundary, taps):
    options = {"sizes": dict.fromkeys("zyx", 50), "boundary": boundary}
    shapes = (50, 50, 50), *[(taps,)] * 3
    plan = einfold.plan("[z+h-1][y+i-1][x+j-1],h,i,j->zyx", *shapes, **options)
    assert plan.multiply_adds == 50**3 * 3 * taps


def test_a_window_that_a_step_does_not_consume_counts_as_its_stored_length():
    plan = einfold.plan("[y+i][x+j],i,j->yx", (100, 200), (5,), (7,), optimize=False)
    assert plan.multiply_adds == 96 * 200 * 5 + 96 * 194 * 7
    transposed = einfold.plan("yx,i,j->[y+i][x+j]", (96, 194), (5,), (7,), optimize=False)
    assert transposed.multiply_adds == 96 * 194 * 5 + 100 * 194 * 7


def test_a_factorised_layer_goes_one_factor_at_a_time():
    shapes = (8, 64, 32, 32), (16, 64), (16, 5), (16, 5), (64, 16)
    options = {"sizes": {"y": 32, "x": 32}}
    plan = einfold.plan("bc[y+i-2][x+j-2],rc,ri,rj,or->boyx", *shapes, **options)
    assert plan.multiply_adds == 8 * 32 * 32 * 16 * (64 + 5 + 5 + 64)


@pytest.mark.parametrize("optimize", ["auto", "optimal"])
def test_a_filter_of_many_axes_stays_separable(optimize):
    positions, taps = "stuvwxyz"[: 8 if optimize == "auto" else 3], "abcdefgh"
    windows = "".join(f"[{x}+{k}]" for x, k in zip(positions, taps))
    shapes = (10,) * len(positions), *[(4,)] * len(positions)
    equation = f"{windows},{','.join(taps[: len(positions)])}->{positions}"
    plan = einfold.plan(equation, *shapes, optimize=optimize)
    assert plan.multiply_adds < 10 ** len(positions) * 4 * 3


def test_a_window_of_many_labels_is_not_cut_into_exponentially_many_regions():
    taps = "abcdefghijklmnopqrstuvw"
    equation = f"x->[2*x+{'+'.join(taps)}]"
    assert shape(equation, (4,), sizes=dict.fromkeys(taps, 3)) == (2 * 3 + 2 * len(taps) + 1,)


def test_the_divisor_of_normalize_counts_as_working_memory():
    arguments = "[y+i-1][x+j-1],ij->yx", (1000, 1000), (3, 3)
    options = {"sizes": {"y": 1000, "x": 1000}, "boundary": "normalize"}
    least = einfold.plan(*arguments, **options).peak_bytes
    assert least > 8_000_000
    with pytest.raises(einfold.OutOfMemoryError, match=f"would do is {least} bytes"):
        einfold.plan(*arguments, memory_limit="1MB", **options)


@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_a_window_is_never_unfolded_and_an_interior_is_never_copied(name):
    plan = einfold.plan(
        "[y+i-7][x+j-7],ij->yx", (4000, 4000), (15, 15), sizes={"y": 4000, "x": 4000}, backend=name
    )
    assert plan.peak_bytes < 4000 * 4000 * 8 / 20


def test_a_separable_filter_stays_separable_among_many_operands():
    shapes = (60, 70), (9,), (9,), *[()] * 8
    plan = einfold.plan("[y+i][x+j],i,j,,,,,,,,->yx", *shapes)
    assert plan.multiply_adds < 60 * 70 * (9 + 9)


def test_many_operands_with_windows_get_an_order():
    equation = f"[x+k],k{''.join(f'{a},{a}' for a in 'abcdefghij')}->x"
    plan = einfold.plan(equation, (1000,), (3, 2), *[(2, 2)] * 9, (2,))
    assert plan.multiply_adds < 998 * 3 + 100


def test_a_printed_plan_shows_windows_and_the_semiring():
    text = str(einfold.plan("[y+i][x+j],i,j->y[2*x]", (9, 8), (3,), (3,), semiring="max-plus"))
    assert "max-plus" in text
    assert "window [y+i] reads an axis of 9, with boundary zero" in text
    assert "window [2*x] writes an axis of 11" in text
