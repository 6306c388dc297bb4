"""Compiled code against the interpreter."""

import sys
from random import Random

import pytest

from einfold.native.compiler.build import compile_functions
from einfold.native.compiler.types import CompileError
from einfold.native.library import LinkedCode
from einfold.native.words import to_bytes
from tests.native import samples

EDGES = [0, 1, -1, 2**31, 2**62, -(2**63), 2**63 - 1, 2**64]


@pytest.fixture(scope="module")
def library():
    return LinkedCode(compile_functions([*samples.SAMPLES, samples.passing]))


@pytest.mark.parametrize("function", samples.SAMPLES)
def test_it_gives_the_interpreters_answer_or_gives_up(library, function):
    machine_code, random, answered = library.built_in(function.__name__), Random(0), 0
    for _ in range(1500):
        is_usual = random.random() < 0.8
        a, b = (random.randint(-30, 30) if is_usual else random.choice(EDGES) for _ in "ab")
        items = tuple(random.randint(-40, 40) for _ in range(random.choice([0, 1, 5, 13, 50])))
        try:
            expected = function(a, b, items)
        except (ArithmeticError, LookupError, ValueError, AssertionError):
            expected = NotImplemented
        result = machine_code(a, b, items)
        assert result == expected or (result is NotImplemented and not is_usual), (a, b, items)
        answered += result is not NotImplemented
    assert answered > 300


def test_records_dicts_and_bytes_pass_in_and_out_and_leak_nothing(library):
    passing, point = library.built_in("passing"), samples.Pair(1000, 0.25)
    table, data = {n: (n, n / 2) for n in range(2000)}, to_bytes(list(range(10**5)))
    before = [sys.getrefcount(each) for each in (point, point.x, table, table[7], data)]
    assert passing(point, table, data) == samples.passing(point, table, data)
    assert passing(None, table, data) is None
    assert passing(point, table, "text") is passing(point, {}, data) is passing() is NotImplemented
    assert before == [sys.getrefcount(each) for each in (point, point.x, table, table[7], data)]


def has_a_set(a: int) -> int:
    return len({a, 1})


def changes_type(a: int) -> float:
    a = a / 2
    return a + 1


def sums_floats(a: int) -> float:
    return sum([a, 0.5])


def shares_a_list(a: int) -> int:
    items = [a]
    items += [a]
    return len(items)


@pytest.mark.parametrize("function", [has_a_set, changes_type, sums_floats, shares_a_list])
def test_what_could_differ_from_python_is_refused_with_its_line(function):
    with pytest.raises(CompileError) as caught:
        compile_functions([function])
    place, line = caught.value.__notes__[0].rsplit(":", 1)
    assert place.endswith("test_compiler.py")
    assert 0 < int(line) - function.__code__.co_firstlineno < 3
