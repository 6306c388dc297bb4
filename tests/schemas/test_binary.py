import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import einfold
from einfold.schemas import forms
from einfold.schemas.binary import decode_sole, encode, read_header
from tests.oracle import BFLOAT16, DTYPES, LAYOUTS, assert_same, random_array

ENTRY = {"dtype": "F64", "shape": [2], "data_offsets": [0, 16]}


def written(array):
    return b"".join(encode({"x": array}, {}).chunks())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_safetensors_library_reads_what_einfold_writes(dtype):
    rng = np.random.default_rng(0)
    for shape in [(), (0, 3), (3, 4, 2)]:
        for layout in LAYOUTS:
            array = random_array(rng, shape, dtype, layout)
            ((_, entry),) = safetensors.deserialize(written(array))
            assert entry["shape"] == [*shape, *[2] * (dtype == np.complex128)]
            assert entry["data"] == array.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d not in (BFLOAT16, "c16")], ids=str)
def test_einfold_reads_what_the_safetensors_library_writes(dtype):
    array = random_array(np.random.default_rng(0), (3, 5), dtype)
    assert_same(decode_sole(memoryview(safetensors.numpy.save({"x": array}))), array)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_array_goes_in_bounded_chunks_whatever_its_layout(layout, monkeypatch):
    monkeypatch.setattr(forms, "CHUNK_BYTES", 100)
    array = random_array(np.random.default_rng(1), (3, 40, 2, 5), "f8", layout)
    chunks = list(forms.chunks_of(array))
    assert max(map(len, chunks)) <= 100
    assert b"".join(chunks) == array.astype("f8").tobytes()


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ([], "must be a JSON object"),
        ({"x": ENTRY | {"data_offsets": [0, 8]}}, r"need \[0, 16\]"),
        ({"x": ENTRY | {"data_offsets": [8, 24]}}, r"need \[0, 16\]"),
        ({"x": ENTRY, "y": ENTRY}, r"need \[16, 32\]"),
        ({"x": ENTRY | {"shape": [2.0]}}, "a shape of integers"),
        ({"x": ENTRY | {"shape": [-2, -1]}}, "negative length"),
        ({"x": ENTRY | {"shape": [0, 2**40, 2**40]}}, "too large for any array"),
        ({"x": ENTRY | {"shape": [1] * 65}}, "65 axes"),
        ({"x": ENTRY | {"dtype": "F8_E4M3"}}, "F8_E4M3"),
        ({"__metadata__": {"einfold": '{"version": 2}'}}, "version 2"),
        ({"__metadata__": {"einfold": {"version": 1}}}, "must be a string"),
        ({"__metadata__": {"einfold": '{"version": 1, "complex": ["x"]}'}}, "keys of tensors"),
    ],
)
def test_a_header_that_does_not_add_up_is_refused_with_the_cause(header, cause):
    with pytest.raises(einfold.EinfoldError, match=cause):
        read_header(json.dumps(header).encode())
