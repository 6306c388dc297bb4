import json
import pickle

import pytest

import einfold
from einfold.planner.plan import plan_from_dict
from tests.planner.order.networks import lattice

CHAIN = "ab,bc,cd->ad", (9, 2), (2, 9), (9, 3)
VERSION_1 = {
    "version": 1,
    "path": [[0, 1], [0, 1]],
    "operands": [
        {"axes": [0, 1], "shape": [9, 2]},
        {"axes": [1, 2], "shape": [2, 9]},
        {"axes": [2, 3], "shape": [9, 3]},
    ],
    "output": {"axes": [0, 3]},
}


def test_a_plan_survives_json():
    plan = einfold.plan(*CHAIN, optimize=False)
    saved = json.loads(json.dumps(plan.to_dict()))
    assert plan_from_dict(saved) == plan
    assert einfold.plan(*CHAIN, optimize=saved).path == plan.path != einfold.plan(*CHAIN).path


def test_a_plan_saved_in_format_1_still_opens():
    assert einfold.plan(*CHAIN, optimize=VERSION_1).path == [(0, 1), (0, 1)]


def test_a_plan_serves_the_same_network_under_other_names_and_dtypes():
    plan = einfold.plan(*CHAIN, optimize=False)
    assert einfold.plan("ij,jk,kl", *CHAIN[1:], dtypes="c8", optimize=plan).path == plan.path


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("ab,bc->ac", (9, 2), (2, 9)), "it has 3 operands, not 2"),
        (("ab,bc,cd->ad", (9, 2), (2, 9), (9, 4)), r"operand 2 has shape \(9, 3\), not \(9, 4\)"),
        (("ab,bc,ad->cd", *CHAIN[1:]), "operand 2 has other labels"),
        (("ab,bc,cd->a", *CHAIN[1:]), "output has other labels"),
    ],
)
def test_a_plan_for_another_network_is_refused(arguments, cause):
    with pytest.raises(einfold.PathError, match=cause):
        einfold.plan(*arguments, optimize=einfold.plan(*CHAIN))


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 2}, "format version 2"), ({"operands": None}, "damaged")]
)
def test_an_unreadable_plan_is_refused(change, cause):
    with pytest.raises(einfold.PathError, match=cause):
        einfold.plan(*CHAIN, optimize={**VERSION_1, **change})


def test_changing_a_saved_plan_leaves_the_plan_alone():
    plan = einfold.plan(*CHAIN)
    plan.to_dict()["steps"].clear()
    assert len(plan.steps) == 2


def test_the_printed_plan_shows_diagonals_broadcasts_and_each_step():
    text = str(einfold.plan("[row][row]j,jk,j->[row]k", (30, 30, 40), (40, 50), (1,)))
    assert "operand 0 is read on its diagonal [row]" in text
    assert "operand 2 broadcasts j" in text
    assert "60,000" in text
    assert len(text.splitlines()) == 7


def test_a_large_networks_plan_is_whole_although_its_steps_come_late():
    equation, shapes = lattice(11, 11)
    plan = einfold.plan(equation, *shapes, optimize="greedy")
    multiply_adds, again = plan.multiply_adds, einfold.plan(equation, *shapes, optimize=plan.path)
    assert multiply_adds == again.multiply_adds == sum(s["multiply_adds"] for s in plan.steps)
    assert plan == again == pickle.loads(pickle.dumps(plan)) and again == plan
    assert str(plan) == str(again) and repr(plan) == repr(again)


def test_the_plan_of_optimize_false_has_the_slices_that_a_call_takes():
    arguments = "ab,ac,ad,bc,bd,cd->", *[(300, 300)] * 6
    plan = einfold.plan(*arguments, optimize=False, backend="numpy")
    assert plan == einfold.compile(*arguments, optimize=False, backend="numpy").plan
    assert plan.peak_bytes <= 2**24
