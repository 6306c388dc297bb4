"""Calls on shapes that have not recurred yet, which are planned in machine code."""

import numpy as np
import pytest

import einfold
from einfold.engine import direct
from einfold.executor.cuda.first_calls import FirstCalls
from einfold.executor.cuda.first_plan import CUBLAS, Target, first_plan
from einfold.executor.patterns import pattern_head, write_pattern
from einfold.options import DEFAULTS
from einfold.planner.cuda import gemm, route
from einfold.planner.cuda.cost import H100
from einfold.planner.cuda.types import NUMBERS, Rounding
from einfold.planner.parse import parse
from tests.executor.cuda.emulator import DeviceArray
from tests.executor.cuda.test_kernels import kernels, random_product
from tests.oracle import LAYOUTS, assert_same, expected, random_array, random_equation


@pytest.fixture(scope="module", autouse=True)
def machine_code():
    first_plan.wait()  # Before the emulator's empty cache folder would have it built again.


@pytest.fixture
def first_call(emulated, monkeypatch):
    """A function that gives the path's result, or None if it declines."""
    first_calls = FirstCalls(emulated._device)
    monkeypatch.setattr(direct, "get_backend", lambda *arguments: emulated)
    monkeypatch.setattr(direct, "open_first_calls", lambda number: first_calls)

    def call(equation, *operands, dtype=None, **options):
        path = direct.first_calls_path(parse(equation), dtype, DEFAULTS._replace(**options), 0)
        result = path and path(tuple(map(DeviceArray.of, operands)), None)
        return result and result.as_numpy()

    return call


def build_families(emulated, dtype):
    """As the engine does when the path declines."""
    for equation in ("i,i->", "i,i,ij->"):
        shapes = [(2000, 2)[: len(term)] for term in equation[:-2].split(",")]
        einfold.einsum(equation, *(np.ones(shape, dtype) for shape in shapes))
    emulated.finish_compiling()


@pytest.mark.parametrize("dtype", ["f8", "f2", "i1"])
def test_they_give_numpys_answer_in_the_order_asked_for(emulated, first_call, dtype):
    build_families(emulated, dtype)
    rng, answered = np.random.default_rng(0), 0
    for order in ("K", "F", "any") * 12:
        equation, shapes = random_equation(rng, (1, 5), (1, 2, 3, 9, 33))
        operands = [random_array(rng, s, dtype, rng.choice(LAYOUTS[:6])) for s in shapes]
        if (result := first_call(equation, *operands, order=order)) is not None:
            answered += 1
            assert_same(result, expected(equation, *operands), equation)
            assert order != "F" or result.flags.f_contiguous
    assert answered > 25


@pytest.mark.parametrize("by_cublas", [False, True])
def test_their_products_split_sums_and_copy_inputs(emulated, first_call, monkeypatch, by_cublas):
    build_families(emulated, "f4")
    if by_cublas:  # Only the interpreter sees these.
        monkeypatch.setattr(first_plan, "machine_code", lambda *arguments: NotImplemented)
        monkeypatch.setattr(route, "_LIBRARY_HOST_MICROSECONDS", -1e3)
        monkeypatch.setattr(gemm, "_LEAST_TERMS", 0)
        monkeypatch.setattr(gemm, "_LEAST_SIDE", 2)
    rng, built = np.random.default_rng(0), len(kernels(emulated))
    long = [random_array(rng, shape, "f4") for shape in ((20, 3000), (3000, 9), (9, 30))]
    for equation, operands in [
        ("ij,jk,kl->li", long),
        *(random_product(rng, "f4") for _ in "abcd"),
    ]:
        assert_same(first_call(equation, *operands), expected(equation, *operands), equation)
    assert len(kernels(emulated)) == built
    assert emulated.driver.used_bytes == 0


def test_the_engine_gets_a_call_that_recurs_or_needs_more(emulated, first_call):
    a = np.ones((40, 40))
    assert first_call("ij,jk->ik", a, a) is None  # Nothing is compiled yet.
    build_families(emulated, "f8")
    answered = [first_call("ij,jk->ki", a, a) is not None for _ in range(20)]
    assert answered[0] and not answered[-1]
    for equation, operands, options in [
        ("ij->ji", [a], {}),
        ("ij,jk->ik", [a, a[1:]], {}),
        ("ij,jk->ik", [a, a.astype("f4")], {}),
        ("ij,jk->ik", [a[:0], a], {}),
        ("ij,jk->ii", [a, a], {}),
        ("ij,jk->ik", [a, a], {"dtype": np.dtype("c16")}),
        ("ij,jk->ik", [a, a], {"semiring": "max-plus"}),
        ("ij,jk->ik", [a, a], {"memory_limit": 10**6}),
        ("ij,jk->ik", [a, a], {"backend": "cpu"}),
        ("ij,jk->ik", [a, a], {"conjugate": (0,)}),
    ]:
        assert first_call(equation, *operands, **options) is None, (equation, options)
    with emulated.capturing():
        assert first_call("ij,kj->ik", a, a) is None


def test_machine_code_plans_as_the_interpreter_does():
    rng, members = np.random.default_rng(0), set()
    for trial in range(300):
        equation, shapes = random_equation(rng, (2, 4), (2, 7, 48, 130, 1024), most_terms=10**10)
        dtype = NUMBERS[trial % 11]  # Up to the signed integers.
        forms = []
        for shape in shapes:
            order = rng.permutation(len(shape))
            strides = np.cumprod([dtype.itemsize, *np.take(shape, order)], dtype=int)[
                np.argsort(order)
            ]
            forms.append((shape, tuple(strides.tolist())))
        head = pattern_head(0, (), ("K", "any")[trial % 2], 2**30, len(shapes), ())
        pattern = write_pattern(head, parse(equation), None)
        rounding = Rounding.of(("auto", "tf32", "half")[trial % 3])
        arguments = pattern, forms, dtype.code, rounding, Target(H100, 2**29)
        plan = first_plan.machine_code(*arguments)
        if plan is not NotImplemented:
            assert plan == first_plan.__wrapped__(*arguments), equation
            members |= {launch[0][0] for launch in plan[-1]} if plan else set()
    assert len(members) > 5 and CUBLAS in members
