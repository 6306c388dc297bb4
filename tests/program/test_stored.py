import copy
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold
from einfold import Program, einsum
from einfold.program.primitive import PRIMITIVES
from tests.oracle import BFLOAT16

VERSION_1 = (Path(__file__).parent / "version-1.json").read_text()
X = np.linspace(0.5, 2, 6).reshape(2, 3)
AT = np.array([[2, -1, 0]])


def everything(named, at):
    """The function that version-1.json was traced from. It has every primitive of that version."""

    def loss(x):
        y = np.exp(np.sin(x)) ** x - np.log(x) / np.sqrt(x) + np.tanh(-np.cos(x)) % 0.4
        y = np.maximum(y, 1.5) + np.minimum(y, abs(x)).max(0) * y.min() + (at // 2)
        is_chosen = ~(x < 1) & (x <= 2) | (x > 3) ^ (x >= 1) & (x != 2) | (x == 0.5)
        z = np.where(is_chosen, y, einfold.stop_gradient(x)) * (1 + 2j)
        y = einfold.put_along_axis(z.conj().imag, at, z.real, 1)
        y = einfold.take_along_axis(np.pad(y, 1)[1:3, ::-1].T.reshape(2, 5), at, 1, mode="clip")
        y = einsum("i[j+k-1],k->ij", y, x[0], sizes={"j": 3}, boundary="clamp", precision="tf32")
        best = einsum("ij,kj->", y, x, semiring="max-plus")
        return best + einsum("ij,kj,kl->", y / 50, x, x, semiring="log", optimize=[(1, 2), (0, 1)])

    return [loss(named["x"]), None], einfold.grad(loss)(named["x"])


def test_a_program_stored_in_version_1_still_runs():
    (value, nothing), gradient = Program.from_json(VERSION_1)({"x": X}, AT)
    (expected, _), slope = everything({"x": X}, AT)
    assert nothing is None
    assert_allclose(value, expected)
    assert_allclose(gradient, slope)


def test_json_and_pickles_keep_constants_bit_for_bit():
    constants = np.array([-0.0, np.nan, np.inf], ">f4"), np.array([2**63 + 1]), np.ones(1, BFLOAT16)
    program = Program.trace(lambda: constants)
    text = program.to_json()
    assert Program.from_json(text).to_json() == text
    for got, expected in zip(pickle.loads(pickle.dumps(program))(), constants):
        assert got.tobytes() == expected.astype(got.dtype).tobytes()
        assert got.dtype.name == expected.dtype.name


def test_whole_numbers_may_be_written_as_floats():
    text = json.dumps(json.loads(VERSION_1, parse_int=float), indent=2)
    assert Program.from_json(text).to_json() == Program.from_json(VERSION_1).to_json()


def test_a_plan_or_an_optimiser_is_stored_as_its_path():
    shapes = (3, 3), (3, 3), (3, 3)
    for optimize in (
        einfold.plan("ij,jk,kl", *shapes, optimize=[(1, 2), (0, 1)]),
        lambda *_: [(1, 2), (0, 1)],
    ):
        program = Program.trace(
            lambda a, o=optimize: einsum("ij,jk,kl", a, a, a, optimize=o), np.eye(3)
        )
        (step,) = json.loads(program.to_json())["steps"]
        assert step["parameters"]["options"] == {"optimize": [[1, 2], [0, 1]]}
        assert_array_equal(Program.from_json(program.to_json())(np.eye(3)), np.eye(3))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["version"], 2, "has version 2, and this einfold reads version 1"),
        (["steps", 0, "primitive"], "eval", r"steps\[0\] has the unknown primitive 'eval'"),
        (["steps", 0, "operands"], [9], "names value 9"),
        (["steps", 0, "operands"], [0], "does not take 1 operand"),
        (["steps", 0, "shape"], [3], r"claims float64\[3\], but gives float64\[2, 3\]"),
        (["steps", 0, "parameters"], {"out": 1}, r"just the members \[\]"),
        (["inputs", 0, "dtype"], "object", r"inputs\[0\].dtype is 'object'"),
        (["inputs", 0, "shape"], [2, -3], "which no array can have"),
        (["constants", 0, "data"], "AA==", r"not float64\[\] in base64"),
        (["outputs"], [2, 2], "a place for each of 2"),
    ],
)
def test_a_malformed_program_is_refused_with_the_place(path, value, message):
    document = json.loads(Program.trace(lambda x: x + 1, X).to_json())
    replace(document, path, value)
    with pytest.raises(einfold.ProgramError, match=message):
        Program.from_json(json.dumps(document))


@pytest.mark.parametrize("text", ["", "[]", "{", "[" * 100_000, None], ids=range(5))
def test_what_is_not_a_program_is_refused(text):
    with pytest.raises(einfold.ProgramError):
        Program.from_json(text)


def replace(document, path, value):
    for key in path[:-1]:
        document = document[key]
    document[path[-1]] = value


def places(value, path=()):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key), member
            yield from places(member, (*path, key))


def test_a_damaged_step_is_refused_or_else_gives_what_it_claims():
    whole, rng = json.loads(VERSION_1), random.Random(0)
    forms = [
        {k: x[k] for k in ("shape", "dtype")}
        for n in ("inputs", "constants", "steps")
        for x in whole[n]
    ]
    by_name = {}
    for step in whole["steps"]:
        by_name.setdefault(step["primitive"], []).append(step)
    odd = [None, True, -1, 0, 1, 2, 3, 2**62, 2**70, 0.5, "", "bool", "int8", [], {}, [[]], [0, 0]]
    for _ in range(800):
        step = rng.choice(by_name[rng.choice(list(by_name))])
        arity = len(step["operands"])
        document = copy.deepcopy(
            whole
            | {"constants": [], "inputs": [forms[n] for n in step["operands"]]}
            | {"steps": [step | {"operands": list(range(arity))}], "outputs": [arity]}
            | {"arguments": {"tuple": ["array"] * arity}, "results": "array"}
        )
        found = list(places(document))
        others = [rng.choice(odd), rng.choice(found)[1], rng.choice(list(PRIMITIVES))]
        replace(document, rng.choice(found)[0], copy.deepcopy(rng.choice(others)))
        try:
            program = Program.from_json(json.dumps(document))
        except einfold.ProgramError:
            continue
        graph = program._recording.graph
        if max(form.nbytes for form in graph.forms) < 10**6:
            inputs = [np.zeros(*form) for form in graph.inputs]
            try:
                results = program._compiled.run(inputs)
            except einfold.EinfoldError:
                continue
            assert [(x.shape, x.dtype) for x in results] == graph.results, document
