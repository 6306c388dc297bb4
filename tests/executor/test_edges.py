"""Small inputs with known answers, each modelled on a public bug report that its line links."""

import json
from pathlib import Path

import numpy as np
import pytest

import einfold
from tests.oracle import BFLOAT16

CASES = list(
    map(json.loads, Path(__file__).with_name("edges.jsonl").read_text("utf-8").splitlines())
)


def build(spec):
    def number(value):
        if isinstance(value, list):
            return complex(number(value[0]), number(value[1]))
        return float(value) if isinstance(value, str) else value

    dtype = BFLOAT16 if spec["dtype"] == "bfloat16" else spec["dtype"]
    array = np.array(list(map(number, spec["data"])), dtype).reshape(spec["shape"])
    match spec.get("layout"):
        case "F":
            return array.copy(order="F")
        case "reversed":
            return np.flip(np.array(np.flip(array), order="C"))
        case "sliding-window":
            series = np.hstack([array[:, 0], array[:, 1:, -1]])
            return np.lib.stride_tricks.sliding_window_view(series, array.shape[2], axis=1)
    return array


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_a_reported_bug_is_absent(backend, case):
    operands = list(map(build, case["operands"]))
    options = {"backend": backend, **case.get("kwargs", {})}
    if out := case.get("out"):
        if "alias" in out:
            options["out"] = operands[out["alias"]]
        else:
            options["out"] = np.full((*out["shape"], 2), out["fill"], out["dtype"])[..., 0]
    if "error" in case["expect"]:
        with pytest.raises(einfold.EinfoldError):
            einfold.einsum(case["equation"], *operands, **options)
        return
    got, want = (
        np.asarray(einfold.einsum(case["equation"], *operands, **options)),
        build(case["expect"]),
    )
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind in "fc" and want.dtype != BFLOAT16:
        np.testing.assert_allclose(got, want, rtol=4 * np.finfo(want.dtype).eps)
    else:
        assert np.array_equal(got, want)
    if "layout" in case["expect"]:
        assert got.flags[case["expect"]["layout"]]
