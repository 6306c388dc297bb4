"""Equations with windows as one launch list, run on a CPU."""

import numpy as np
import pytest

import einfold
from tests.loops import Case, Index, by_loops, random_case
from tests.oracle import LAYOUTS, random_array


def check(case, operands, semiring="sum-product", **options):
    options |= case.options
    contraction = einfold.compile(case.equation, *operands, semiring=semiring, **options)
    want = by_loops(case, operands, semiring)
    for _ in range(3):  # The third call replays a graph.
        np.testing.assert_array_equal(contraction(*operands), want, case.equation)


def test_random_windows_agree_with_nested_loops(emulated, general):
    rng = np.random.default_rng(0)
    for _ in range(60):
        case = random_case(rng, most_terms=300)
        check(case, [random_array(rng, s, "i8", rng.choice(LAYOUTS[:6])) for s in case.shapes])
    assert sum(launch_list.graphed > 2 for launch_list in emulated.launch_lists) > 10


@pytest.mark.parametrize(
    ("semiring", "dtype", "value"),
    [("sum-product", "f2", np.inf), ("sum-product", "c16", np.nan), ("min-plus", "f4", -np.inf)],
)
def test_a_weight_that_meets_only_padding_is_left_out(emulated, semiring, dtype, value):
    sizes = {"y": 6, "x": 5, "i": 3, "j": 3, "o": 2}
    y, x, i, j, o = (Index({label: 1}, None, size) for label, size in sizes.items())
    image = [Index({"y": 1, "i": 1}, -1, 6), Index({"x": 2, "j": -1}, 1, 9)]
    case = Case([image, [o, i, j]], [o, y, x], sizes, set())
    operands = [np.ones(shape, dtype) for shape in case.shapes]
    operands[1][1, 0, 0] = value
    check(case, operands, semiring)
    assert len(emulated.launch_lists) == 1  # The host had nothing to wait for or to mend.


def test_a_term_stays_left_out_through_later_steps(emulated):
    sizes = {"x": 5, "y": 4, "k": 2}
    x, y, k = (Index({label: 1}, None, size) for label, size in sizes.items())
    case = Case([[Index({"x": 1, "y": 1, "k": 1}, -3, 2)], [k], [y]], [x], sizes, set())
    operands = [np.ones(shape) for shape in case.shapes]
    operands[2][0] = np.inf
    check(case, operands, optimize=False)
    assert len(emulated.launch_lists) == 1


def test_windows_are_scaled_and_conjugated(emulated, general):
    rng = np.random.default_rng(1)
    for _ in range(15):
        case = random_case(rng, most_terms=100)
        first, *others = operands = [random_array(rng, shape, "c16") for shape in case.shapes]
        want = by_loops(case, [first.conj(), *others])
        out, options = np.ones_like(want), {"alpha": 2j, "beta": 3, "conjugate": [0]}
        einfold.einsum(case.equation, *operands, out=out, backend="cuda", **options, **case.options)
        np.testing.assert_array_equal(out, 2j * want + 3, case.equation)
    assert emulated.launch_lists
