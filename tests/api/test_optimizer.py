import os
import subprocess
import sys

import numpy as np
import opt_einsum
import opt_einsum.testing
import pytest

import einfold
from tests.oracle import assert_same


def network(count=14):
    equation, shapes = opt_einsum.testing.rand_equation(count, 3, n_out=2, d_max=4, seed=1)
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, shape).astype(float) for shape in shapes]
    return equation, arrays, opt_einsum.contract(equation, *arrays, optimize="greedy")


def test_opt_einsum_gets_the_path_of_a_plan():
    equation, arrays, want = network()
    optimizer = einfold.Optimizer(minimize="flops")
    path, _ = opt_einsum.contract_path(equation, *arrays, optimize=optimizer)
    cost = einfold.plan(equation, *arrays, optimize=path).multiply_adds
    assert cost == einfold.plan(equation, *arrays, minimize="flops").multiply_adds
    assert_same(opt_einsum.contract(equation, *arrays, optimize=optimizer), want)


def test_cotengra_and_quimb_take_it():
    cotengra, quimb = pytest.importorskip("cotengra"), pytest.importorskip("quimb.tensor")
    equation, arrays, want = network()
    assert_same(cotengra.einsum(equation, *arrays, optimize=einfold.Optimizer()), want)
    inputs, output = equation.split("->")
    tensors = quimb.TensorNetwork(map(quimb.Tensor, arrays, map(tuple, inputs.split(","))))
    got = tensors.contract(output_inds=tuple(output), optimize=einfold.Optimizer())
    assert_same(got.data, want)


@pytest.mark.parametrize(
    ("options", "passed"),
    [({}, 100), ({"max_size": 100}, None), ({"memory_limit": 800}, None)],
)
def test_a_limit_is_met_by_the_order_alone(options, passed):
    # The cheaper order makes a tensor of 15 x 7 elements, and the other one of 10 x 10.
    call = ["ab", "bc", "cd"], "ad", {"a": 15, "b": 10, "c": 7, "d": 10}
    assert einfold.Optimizer(minimize="flops")(*call) == [(0, 1), (0, 1)]
    assert einfold.Optimizer(minimize="flops", **options)(*call, passed) == [(1, 2), (0, 1)]


def test_one_or_two_operands_need_no_search():
    assert einfold.Optimizer()(["ab"], "a", {"a": 2, "b": 3}) == [(0,)]
    assert einfold.Optimizer()(["ab", "b"], "", {"a": 2, "b": 3}) == [(0, 1)]


def test_bad_options_and_missing_sizes_are_refused():
    with pytest.raises(einfold.OptionError, match="minimize"):
        einfold.Optimizer(minimize="speed")
    with pytest.raises(einfold.ShapeError, match="label 'b'"):
        einfold.Optimizer()(["ab", "b"], "", {"a": 2})
    with pytest.raises(einfold.EquationError, match="label 99 is in no operand"):
        einfold.Optimizer()([{1}], {99}, {1: 2, 99: 2})
    with pytest.raises(einfold.EquationError, match="at least one"):
        einfold.Optimizer()([], set(), {})


def test_the_path_does_not_depend_on_the_hashes_of_strings():
    code = (
        "import einfold, opt_einsum, opt_einsum.testing as t;"
        "e, s = t.rand_equation(20, 3, d_min=2, d_max=2, seed=1);"
        "print(opt_einsum.contract_path(e, *s, shapes=True, optimize=einfold.Optimizer())[0])"
    )
    paths = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(paths) == 1
