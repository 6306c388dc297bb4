"""Every rule against an oracle that uses none: NumPy, a Python loop, or finite differences."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold
from benchmarks.report import table
from einfold.program.primitive import PRIMITIVES, RULES, manifest
from tests.program.cases import CASES, draw

STEP = 1e-6
every_case = pytest.mark.parametrize("name", CASES)


def like(arrays, seed):
    """A random direction for each inexact array."""
    rng = np.random.default_rng(seed)

    def direction(x):
        parts = rng.normal(size=(2, *x.shape))
        return np.asarray(parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0])

    return tuple(direction(x) if x.dtype.kind in "fc" else None for x in arrays)


def difference(function, arguments, directions):
    def moved(step):
        return function(*(x if d is None else x + step * d for x, d in zip(arguments, directions)))

    return (moved(STEP) - moved(-STEP)) / (2 * STEP)


def inner(left, right):
    return sum(np.vdot(x, y).real for x, y in zip(left, right) if x is not None)


def slope(case):
    """A function whose graph holds the case's linearisation and its transposition."""

    def energy(*arguments):
        return np.sin(case.function(*arguments)).real.sum()

    def flat_gradient(*arguments):
        gradients = einfold.grad(energy, case.varying)(*arguments)
        return einfold.concatenate([each.reshape(-1) for each in gradients])

    return flat_gradient


def batches(name, mapped):
    """Three samples, and the arguments that stack them along the last axis where `mapped`."""
    draws = [draw(name, seed).arguments for seed in range(3)]
    samples = [[x if m else y for x, y, m in zip(each, draws[0], mapped)] for each in draws]
    stacked = [np.stack(xs, -1) if m else xs[0] for xs, m in zip(zip(*samples), mapped)]
    return samples, stacked


@every_case
def test_a_stored_program_gives_what_the_function_does(name, on_device):
    function, arguments = draw(name)
    program = einfold.Program.from_json(einfold.Program.trace(function, *arguments).to_json())
    for got in on_device(program, *arguments), program(*arguments, backend="numpy"):
        assert_allclose(got, function(*arguments), 1e-12, 1e-14, strict=True)


@every_case
def test_vmap_agrees_with_a_loop_whichever_arguments_are_mapped(name, on_device):
    function, arguments = draw(name)
    program, count = einfold.Program.trace(function, *arguments), len(arguments)
    for mapped in {(True,) * count, *(tuple(n == at for n in range(count)) for at in range(count))}:
        samples, stacked = batches(name, mapped)
        batched = einfold.vmap(program, [-1 if m else None for m in mapped], -1)
        expected = np.stack([function(*sample) for sample in samples], -1)
        assert_allclose(on_device(batched, *stacked), expected, 1e-12, 1e-14, strict=True)


@every_case
def test_jvp_and_vjp_agree_with_finite_differences(name, on_device):
    function, arguments = draw(name)
    directions = like(arguments, 1)
    expected, change = function(*arguments), difference(function, arguments, directions)
    value, tangent = on_device(lambda *x: einfold.jvp(function, *x), arguments, directions)
    assert_allclose(value, expected, 1e-12, 1e-14, strict=True)
    assert_allclose(tangent, change, 1e-6, 1e-7, strict=True)

    (weights,) = like([expected], 2)
    value, cotangents = on_device(lambda *x: einfold.vjp(function, *x), arguments, weights)
    assert_allclose(value, expected, 1e-12, 1e-14, strict=True)
    assert_allclose(inner(cotangents, directions), inner([weights], [change]), 1e-6, 1e-7)
    for cotangent, direction in zip(cotangents, directions):
        assert direction is None or (cotangent.shape, cotangent.dtype) == (
            direction.shape,
            direction.dtype,
        )


@every_case
def test_second_derivatives_agree_with_differences_of_gradients(name, on_device):
    case = draw(name)
    gradient, directions = slope(case), like(case.arguments, 3)
    change = difference(gradient, case.arguments, directions)
    (weights,) = like([change], 4)
    _, cotangents = on_device(lambda *x: einfold.vjp(gradient, *x), case.arguments, weights)
    assert_allclose(inner(cotangents, directions), inner([weights], [change]), 1e-5, 1e-6)


@every_case
def test_vmap_of_grad_agrees_with_a_loop(name, on_device):
    case = draw(name)
    samples, stacked = batches(name, [True] * len(case.arguments))
    expected = [slope(case)(*sample) for sample in samples]
    assert_allclose(on_device(einfold.vmap(slope(case), -1), *stacked), expected, 1e-10, 1e-12)


def test_the_cases_exercise_every_rule_that_the_manifest_claims(monkeypatch):
    """It traces what the tests above run, and notes each rule that is called."""
    claims = {
        (n, rule) for n, row in manifest().items() for rule in row if row[rule] == "supported"
    }
    called = set()

    def spy(rule, method):
        return lambda self, *given: called.add((self.name, rule)) or method(self, *given)

    for name, rule in claims:
        kind = PRIMITIVES[name]
        monkeypatch.setattr(kind, RULES[rule], spy(rule, getattr(kind, RULES[rule])))
    einfold.release_memory()
    for name in CASES:
        case = draw(name)
        _, stacked = batches(name, [True] * len(case.arguments))
        gradient = einfold.Program.trace(slope(case), *case.arguments)
        weights = gradient(*case.arguments, backend="numpy")  # A CPU would fuse the steps.
        einfold.Program.trace(case.function, *case.arguments)(*case.arguments, backend="numpy")
        einfold.Program.trace(einfold.vmap(case.function, -1), *stacked)
        einfold.Program.trace(einfold.vmap(gradient, -1), *stacked)
        einfold.Program.trace(lambda *x: einfold.vjp(gradient, x, weights), *case.arguments)  # noqa: B023
    assert claims - called == set()


def manifest_table():
    """Primitives with the same entries share a row."""
    rows = defaultdict(list)
    for name, row in manifest().items():
        rows[tuple(row.values())].append(f"`{name}`")
    return table(
        ["Primitives", *map(str.title, RULES)], ([", ".join(v), *k] for k, v in rows.items())
    )


def test_the_docs_print_the_manifest():
    assert manifest_table() in (Path(__file__).parents[2] / "docs/primitives.md").read_text("utf-8")


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_rule_that_the_manifest_does_not_claim_raises(name):
    kind, row = PRIMITIVES[name], manifest()[name]
    assert row["evaluation"] == row["batching"] == "supported"
    for rule in [rule for rule in row if row[rule] != "supported"]:
        assert row[rule] in ("does not apply", "refused")
        with pytest.raises(einfold.TraceError, match=f"{name} has no {rule} rule: it"):
            getattr(kind, RULES[rule])(object.__new__(kind), None, None, None)
