import json

import numpy as np
import pytest

import einfold
from einfold.planner.form import Form
from einfold.schemas.text import array_from_flat, array_from_lists, json_chunks, read_json
from tests.oracle import DTYPES, assert_same


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_pattern_but_a_nan_survives_json(dtype):
    raw = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 5000 * 16, np.uint8)
    array = raw.view(dtype)[:5000].reshape(50, 100)
    document = json.loads("".join(json_chunks(array)), parse_constant=pytest.fail)
    assert (document["shape"], document["dtype"]) == ([50, 100], dtype.name)
    back = array_from_flat(document["data"], Form((50, 100), dtype), "x")
    with np.errstate(invalid="ignore"):
        is_number = array == array
        assert np.array_equal(back == back, is_number)
    assert back[is_number].tobytes() == array[is_number].tobytes()


@pytest.mark.parametrize(
    "data", [3, 2.5, True, [], [[], []], [1, 2], [1, 2.0], [True, 2], [2**63], [[2**63 - 1]]]
)
def test_a_nested_list_gets_the_dtype_that_numpy_gives_it(data):
    assert_same(array_from_lists(data, "x"), np.asarray(data))


def test_values_that_are_not_finite_are_strings_both_ways():
    array = array_from_lists([1, "nan", "inf", "-inf"], "x")
    assert json.loads("".join(json_chunks(array)))["data"] == [1.0, "nan", "inf", "-inf"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([[1, 2], [3]], "differ in length"),
        ([1, [2]], "differ in length"),
        (["1.5"], "'1.5'"),
        ([None], "None"),
        ([{}], "{}"),
        ([2**64], "64 bits"),
        ([0.5, 10**400], "cannot hold"),
    ],
)
def test_a_list_that_is_no_array_of_numbers_is_refused(data, cause):
    with pytest.raises(einfold.EinfoldError, match=cause):
        array_from_lists(data, "x")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1.5, "i4"), (128, "i1"), (-1, "u8"), ("nan", "i8"), (2, "?"), (1e39, "f4"), (7e4, "f2")],
)
def test_a_value_that_its_dtype_cannot_hold_is_never_changed_silently(value, dtype):
    with pytest.raises(einfold.DTypeError, match="cannot hold"):
        array_from_flat([value], Form((1,), np.dtype(dtype)), "x")


def test_a_repeated_key_is_refused():
    with pytest.raises(einfold.RequestError, match="'a' is repeated"):
        read_json(b'{"a": 1, "a": 2}', "x")


def test_nesting_is_allowed_up_to_the_limit_and_no_further():
    assert read_json(b"[[[[1]]], []]", "x", 4) == [[[[1]]], []]
    with pytest.raises(einfold.LimitError, match="max_nesting=3"):
        read_json(b"[[[[1]]], []]", "x", 3)


def test_an_integer_loses_no_digits_on_its_way_through_a_float():
    with pytest.raises(einfold.DTypeError, match="past int64"):
        array_from_lists([2**63 + 1, -1], "x")
    form = Form((1,), np.dtype("i8"))
    with pytest.raises(einfold.DTypeError, match="no point"):
        array_from_flat(read_json(b"[9007199254740993.0]", "x"), form, "x")
    assert array_from_flat(read_json(b"[9007199254740993]", "x"), form, "x") == 2**53 + 1
    assert array_from_flat(read_json(b"[1e15]", "x"), form, "x") == 10**15
