"""Calls on shapes that the process has not seen, which the compiled planner takes."""

import logging

import numpy as np
import pytest

import einfold
from einfold.executor.cpu import planner
from einfold.executor.cpu.plan_cache import plans
from einfold.executor.cpu.records import PLAN_SLOT_BITS
from einfold.planner.cpu.machine import AVX2, AVX512, NEON
from tests.api.test_split_axes import random_split
from tests.executor.cpu.test_kernels import LENGTHS, pretend
from tests.oracle import DTYPES, LAYOUTS, assert_same, expected, random_array, random_equation


@pytest.fixture
def events(caplog):
    einfold.release_memory()
    caplog.set_level(logging.DEBUG, "einfold")

    def since_last_time():
        found = [record.event for record in caplog.records if record.event != "compiled"]
        caplog.clear()
        return found

    return since_last_time


@pytest.fixture
def compared(monkeypatch):
    """Makes each compiled function check its answers against the interpreter's."""
    answers = []
    for function in (planner.summary_of, planner.program_of, planner.direct_plan_of):
        function.wait()

        def check(*arguments, source=function.__wrapped__, machine_code=function.machine_code):
            answers.append(machine_code(*arguments))
            assert answers[-1] == source(*arguments)
            return answers[-1]

        monkeypatch.setattr(function, "machine_code", check)
    einfold.release_memory()
    yield answers
    einfold.release_memory()


def test_compiled_and_interpreted_planning_give_the_same_programs(compared):
    rng = np.random.default_rng(1)
    for number in range(150):
        equation, shapes = random_equation(rng, (1, 4), LENGTHS[number % 3], most_terms=500_000)
        dtype = ["f8", "f4", "c16", "f2", "i2"][number % 5]
        operands = [random_array(rng, shape, dtype, rng.choice(LAYOUTS[:6])) for shape in shapes]
        einfold.einsum(equation, *operands, order=rng.choice(["K", "any", "F"]))
    assert sum(map(bool, compared)) > 140


def test_compiled_and_interpreted_planning_split_axes_alike(compared):
    rng = np.random.default_rng(4)
    for _ in range(80):
        equation, shapes, sizes, answer = random_split(rng)
        operands = [random_array(rng, shape, "f8", rng.choice(LAYOUTS[:6])) for shape in shapes]
        got = einfold.einsum(equation, *operands, sizes=sizes, order=rng.choice(["K", "any", "F"]))
        assert_same(got, answer(*operands), equation)
    assert sum(map(bool, compared)) > 70


def test_compiled_and_interpreted_planning_agree_for_other_machines(compared, monkeypatch):
    rng = np.random.default_rng(2)
    for number in range(150):
        pretend(monkeypatch, (AVX512, AVX2, NEON)[number % 3], 2**14, int(rng.choice([1, 5, 64])))
        equation, shapes = random_equation(rng, (2, 4), (2, 3, 17, 64, 700, 5000), 10**11)
        einfold.plan(equation, *shapes, dtype=["f8", "f4", "c8", "u1"][number % 4])
    assert len(compared) >= 150


def test_einsum_gives_the_bits_and_the_layout_that_a_compiled_contraction_does():
    rng = np.random.default_rng(3)
    for number in range(120):
        equation, shapes = random_equation(rng, (1, 5), LENGTHS[number % 3], most_terms=200_000)
        operands = [
            random_array(rng, shape, "f4", rng.choice(LAYOUTS[:3])) * np.float32(0.1)
            for shape in shapes
        ]
        options = {"order": rng.choice(["K", "any", "F"]), "optimize": bool(number % 4)}
        one_shot = np.asarray(einfold.einsum(equation, *operands, **options))
        compiled = np.asarray(einfold.compile(equation, *operands, **options)(*operands))
        varying = np.array(one_shot.shape) > 1
        assert one_shot.tobytes() == compiled.tobytes(), equation
        assert (np.array(one_shot.strides) == compiled.strides)[varying].all(), equation


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_equation_follows_changing_sizes_ranks_and_outs(dtype):
    rng = np.random.default_rng(4)
    for _ in range(25):
        batch, (i, j, k) = tuple(rng.integers(1, 4, rng.integers(3))), rng.integers(1, 20, 3)
        a = random_array(rng, (*batch, i, j), dtype, rng.choice(LAYOUTS[:6]))
        b = random_array(rng, (*batch[rng.integers(3) :], j, k), dtype, rng.choice(LAYOUTS[:6]))
        want = expected("...ij,...jk->k...i", a, b)
        out = random_array(rng, want.shape, dtype, rng.choice(LAYOUTS[:5]))
        assert_same(einfold.einsum("...ij,...jk->k...i", a, b), want)
        assert einfold.einsum("...ij,...jk->k...i", a, b, out=out) is out
        assert_same(out, want)


@pytest.mark.parametrize("count", [10, 11, 14, 30])
def test_a_long_chain_follows_changing_sizes_in_the_order_that_compile_finds(count):
    rng = np.random.default_rng(count)
    for _ in range(3):
        sides = rng.integers(2, 12, count + 1)
        matrices = [rng.random(sides[n : n + 2]) for n in range(count)]
        call = [x for n, matrix in enumerate(matrices) for x in (matrix, [n, n + 1])]
        result = einfold.einsum(*call)
        np.testing.assert_allclose(result, np.linalg.multi_dot(matrices))
        assert result.tobytes() == einfold.compile(*call)(*matrices).tobytes()


def test_an_out_that_overlaps_an_operand_is_right_after_one_that_did_not():
    memory = np.arange(72.0)
    a, want = memory[:36].reshape(6, 6), np.arange(36.0).reshape(6, 6) @ np.eye(6)[::-1]
    for start in (36, 35, 3):
        memory[:] = np.arange(72.0)
        out = memory[start : start + 36].reshape(6, 6)
        assert np.array_equal(einfold.einsum("ij,jk->ik", a, np.eye(6)[::-1], out=out), want)


def test_a_view_outlives_its_operand_and_is_as_writeable():
    for length in range(2, 6):
        operand = np.arange(length * length * 2.0).reshape(length, 2, length).copy()
        operand.flags.writeable = length % 2
        view, want = einfold.einsum("iji->ji", operand), np.einsum("iji->ji", operand).copy()
        assert view.base is operand
        del operand
        assert view.flags.writeable == length % 2
        assert np.array_equal(view, want)


def test_more_shapes_than_the_cache_holds_are_each_planned_rightly():
    ones = np.ones(2 * 2**PLAN_SLOT_BITS, np.int64)
    lengths = [*range(1, len(ones), 3)] * 2
    assert [einfold.einsum("i,i", ones[:n], ones[:n]) for n in lengths] == lengths
    assert plans._bytes <= 32 * 2**20


def test_the_log_reports_each_new_equation_and_each_new_shape_once(events):
    a = np.ones((5, 5))
    einfold.einsum("ij,jk->ik", a, a)
    assert events() == ["parsed", "planned"]
    einfold.einsum("ij,jk->ik", a, a)
    assert events() == []
    einfold.einsum("ij,jk->ik", a[:4], a)
    assert events() == ["planned"]
    einfold.einsum("ij,jk->ik", a, a.astype("f4"))
    assert events() == ["planned"]


def test_equations_that_differ_only_in_their_labels_names_share_a_plan(events):
    a = np.ones((5, 5))
    einfold.einsum("ij,jk->ik", a, a)
    einfold.einsum("[row]z,zA->[row]A", a, a)
    einfold.einsum(a, [7, 1], a, [1, 9], [7, 9])
    einfold.tensordot(a, a, 1)
    assert events().count("planned") == 1
