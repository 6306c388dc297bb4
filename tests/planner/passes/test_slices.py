import json
import math
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import einfold
from einfold.executor.backends import get_backend
from einfold.planner.plan import effort_of
from einfold.planner.render import count_chunks
from tests.oracle import assert_same, random_array, random_equation

CLIQUE = "ab,ac,ad,bc,bd,cd->"
CHAIN = "ij,jk,kl->il"


def recount(equation, shapes, plan):
    """The multiply-adds and the largest intermediate, from the path and the sliced labels alone."""
    terms, output = equation.split("->")
    sizes = {n: size for t, shape in zip(terms.split(","), shapes) for n, size in zip(t, shape)}
    sliced = set(plan.sliced_labels)
    assert plan.slice_count == math.prod(sizes[label] for label in sliced)
    alive = [(set(term) - sliced, bool(set(term) & sliced)) for term in terms.split(",")]
    total, stored = 0, [0]
    for entry in plan.path:
        (a, a_varies), (b, b_varies) = (alive.pop(at) for at in sorted(entry, reverse=True))
        kept = (a | b) & set(output).union(*(labels for labels, _ in alive))
        total += math.prod(map(sizes.get, a | b)) * (
            plan.slice_count if a_varies or b_varies else 1
        )
        stored.append(math.prod(map(sizes.get, kept)))
        alive.append((kept, a_varies or b_varies))
    return total, max(stored[:-1])


def lattice(side, bond):
    names = iter(map(chr, range(0x100, 0x1000)))
    terms = {(x, y): "" for x in range(side) for y in range(side)}
    for x, y in list(terms):
        for other in filter(terms.__contains__, ((x + 1, y), (x, y + 1))):
            label = next(names)
            terms[x, y] += label
            terms[other] += label
    return ",".join(terms.values()) + "->", [(bond,) * len(term) for term in terms.values()]


@pytest.mark.parametrize("max_size", [1, 30, 300])
def test_the_figures_follow_from_the_path_and_the_sliced_labels(max_size):
    equation, shapes = lattice(4, 5)
    plan = einfold.plan(equation, *shapes, max_size=max_size)
    multiply_adds, largest = recount(equation, shapes, plan)
    assert plan.slice_count > 1 and largest <= max_size
    assert plan.multiply_adds == multiply_adds == sum(s["multiply_adds"] for s in plan.steps)
    assert all(step["result_bytes"] <= 8 * max_size for step in plan.steps)


@pytest.mark.parametrize("limit", [{"memory_limit": "64MiB"}, {"max_size": 10**6}])
def test_a_clique_of_large_matrices_is_sliced_without_repeating_work(limit):
    shapes = [(1000, 1000)] * 6
    plan = einfold.plan(CLIQUE, *shapes, **limit)
    assert plan.slice_count > 1 and plan.peak_bytes <= 2**26
    assert plan.multiply_adds < 1.2 * einfold.plan(CLIQUE, *shapes).multiply_adds


def test_a_lattice_in_a_sixth_of_its_memory_repeats_little_work():
    equation, shapes = lattice(6, 12)
    whole, sliced = (einfold.plan(equation, *shapes, memory_limit=n) for n in (None, "18MiB"))
    assert sliced.peak_bytes <= 18 * 2**20
    assert sliced.executed_multiply_adds < 2.5 * whole.multiply_adds < sliced.multiply_adds


def test_what_no_slice_changes_runs_once():
    shapes = [(20, 30), (30, 20), *[(20, 20)] * 5]
    plan = einfold.plan("cx,xd,ab,ac,ad,bc,bd->", *shapes, optimize=[(0, 1), (0, 1, 2, 3, 4, 5)])
    saved = plan.to_dict() | {"sliced_labels": ["a"]}
    sliced = einfold.plan("cx,xd,ab,ac,ad,bc,bd->", *shapes, optimize=saved)
    assert [s["multiply_adds"] for s in sliced.steps if not s["repeated"]] == [20 * 30 * 20]
    assert "20 slices of a" in str(sliced) and "once" in str(sliced)


def test_neighbouring_slices_run_together_where_there_is_room():
    plan = einfold.plan(CHAIN, *[(2000, 2000)] * 3, memory_limit="8MiB")
    assert plan.slice_count == 2000
    assert plan.to_dict()["slice_widths"][0] >= 200


def test_a_limit_that_is_met_anyway_changes_nothing():
    shapes = [(30, 30)] * 6
    limited = einfold.plan(CLIQUE, *shapes, memory_limit="1GiB", max_size=30**3)
    assert limited.to_dict() == einfold.plan(CLIQUE, *shapes).to_dict()


def test_a_refusal_names_the_least_limit_that_would_do(backend):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(12):
        equation, shapes = random_equation(rng, (3, 6), (2, 5, 40))
        try:
            einfold.plan(equation, *shapes, memory_limit=1, backend=backend)
        except einfold.OutOfMemoryError as error:
            least, refused = int(re.search(r"would do is (\d+) bytes", str(error))[1]), refused + 1
            plan = einfold.plan(equation, *shapes, memory_limit=least, backend=backend)
            assert plan.peak_bytes <= least
            with pytest.raises(einfold.OutOfMemoryError):
                einfold.plan(equation, *shapes, memory_limit=least - 1, backend=backend)
    assert refused


def test_the_labels_of_a_window_that_is_written_are_never_sliced():
    with pytest.raises(einfold.OutOfMemoryError, match="the least that would do is 98"):
        einfold.plan("bx,b,k->[x+k]", (50, 98), (50,), (3,), optimize=False, max_size=10)


def test_a_step_runs_again_only_when_a_label_moves_that_it_depends_on():
    equation, shapes = "ax,xy,bz,zy->ab", [(8, 300), (300, 200), (6, 400), (400, 200)]
    whole = einfold.plan(equation, *shapes, optimize=[(0, 1), (0, 1), (0, 1)])
    saved = whole.to_dict() | {"sliced_labels": ["b", "a"], "slice_widths": [3, 1]}
    plan = einfold.plan(equation, *shapes, optimize=saved)
    steps = {step["result"]: (step["runs"], step["executed_multiply_adds"]) for step in plan.steps}
    assert steps == {4: (16, 2 * 8 * 300 * 200), 5: (2, 6 * 400 * 200), 6: (16, 8 * 6 * 200)}
    assert plan.executed_multiply_adds == plan.to_dict()["executed_multiply_adds"] == 1_449_600
    assert plan.multiply_adds > 4 * plan.executed_multiply_adds and "1,449,600" in str(plan)


def test_constants_keep_to_a_limit_that_a_saved_plan_did_not_have():
    ones = np.ones((60, 60))
    saved, constants = einfold.plan(CLIQUE, *[ones] * 6), dict.fromkeys(range(1, 6), ones)
    contraction = einfold.compile(CLIQUE, ones, constants=constants, optimize=saved, max_size=3600)
    assert max(step["result_bytes"] for step in contraction.plan.steps) <= 8 * 3600
    assert contraction(ones) == 60**4


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_measured_memory_stays_within_the_limit(backend):
    operands = [np.ones((36,) * rank) for rank in (2, 2, 4, 2, 2)]
    equation, limit = "pi,qj,ijkl,rk,sl->pqrs", 2**21
    contraction = einfold.compile(equation, *operands, memory_limit=limit, backend=backend)
    tracemalloc.start()
    try:
        result = contraction(*operands)
        peak = tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()
    assert (result == 36**4).all() and peak <= 1.1 * limit
    assert contraction.plan.slice_count > 1


def test_compile_slices_to_fit_the_device_and_plan_does_not():
    shapes = [(30_000, 30_000)] * 6  # An intermediate would take 27 TB.
    assert einfold.plan(CLIQUE, *shapes, dtypes="i1").slice_count == 1
    plan = einfold.compile(CLIQUE, *shapes, dtypes="i1").plan
    assert plan.slice_count > 1 and plan.peak_bytes < get_backend("cpu").capacity


def test_einsum_slices_to_fit_a_small_device(monkeypatch):
    monkeypatch.setattr(get_backend("numpy"), "capacity", 200_000)
    operands = [random_array(np.random.default_rng(n), (31, 31)) for n in range(6)]
    assert einfold.plan(CLIQUE, *operands, backend="numpy").peak_bytes > 200_000
    assert einfold.einsum(CLIQUE, *operands, backend="numpy") == np.einsum(CLIQUE, *operands)


def test_a_saved_plan_keeps_its_slices_without_the_limit():
    equation, shapes = lattice(3, 7)
    plan = einfold.plan(equation, *shapes, memory_limit=4000)
    for saved in (plan, json.loads(json.dumps(plan.to_dict()))):
        assert einfold.plan(equation, *shapes, optimize=saved).to_dict() == plan.to_dict()
    assert plan.slice_count > 1


def test_a_saved_plan_that_converts_operands_takes_no_more_memory_than_it_did():
    shapes, dtypes = [(700, 700)] * 3, ["f4", "f4", "f8"]
    plan = einfold.plan(CHAIN, *shapes, dtypes=dtypes, memory_limit="1MiB")
    assert einfold.plan(CHAIN, *shapes, dtypes=dtypes, optimize=plan).peak_bytes <= plan.peak_bytes


def test_a_saved_plan_is_sliced_further_under_a_lower_limit():
    shapes = [(60, 60)] * 6
    first = einfold.plan(CLIQUE, *shapes, max_size=3600)
    second = einfold.plan(CLIQUE, *shapes, optimize=first, max_size=100)
    assert second.path == first.path and set(second.sliced_labels) > set(first.sliced_labels)


def test_a_tree_of_cotengras_brings_its_path_and_its_slices():
    cotengra = pytest.importorskip("cotengra")
    equation, shapes = "zy,yx,xw,wz,yw->xz", [(3, 4), (4, 5), (5, 6), (6, 3), (4, 6)]
    operands = [random_array(np.random.default_rng(n), shape) for n, shape in enumerate(shapes)]
    tree = cotengra.einsum_tree(equation, *shapes, optimize="greedy", canonicalize=False)
    for sliced in ([], ["w"], ["w", "x"]):  # The same tree, changed in place.
        for label in sliced[-1:]:
            tree.remove_ind_(label)
        plan = einfold.plan(equation, *operands, optimize=tree)
        assert sorted(plan.sliced_labels) == sliced and plan.path == list(tree.get_path())
        got = einfold.einsum(equation, *operands, optimize=tree)
        assert_same(got, np.einsum(equation, *operands))
    with pytest.raises(einfold.PathError, match="another network"):
        einfold.einsum(equation.replace("xz", "x"), *operands, optimize=tree)
    with pytest.raises(einfold.PathError, match="fixes 'y'"):
        einfold.einsum(equation, *operands, optimize=tree.remove_ind("y", project=0))


@pytest.mark.parametrize("seed", range(2))
def test_under_a_limit_auto_is_never_much_worse_than_left_to_right(seed):
    sides = np.random.default_rng(seed).integers(24, 201, 61).tolist()
    chain = [x for at in range(60) for x in (tuple(sides[at : at + 2]), [at, at + 1])]
    efforts = []
    for limit in ("150KiB", "300KiB"):
        auto, simple = (
            effort_of(einfold.plan(*chain, [0, 60], optimize=each, memory_limit=limit))
            for each in ("auto", False)
        )
        assert auto < 1.5 * simple
        efforts.append(auto)
    assert efforts[1] < 1.5 * efforts[0]


def test_a_plan_saved_by_the_first_release_still_runs():
    saved = json.loads((Path(__file__).parents[1] / "plan-0.1.0.json").read_text())
    a, b, c = (random_array(np.random.default_rng(0), shape) for shape in ((4, 5), (5, 6), (6, 2)))
    assert_same(einfold.einsum(CHAIN, a, b, c, optimize=saved), a @ b @ c)
    assert einfold.plan(CHAIN, a, b, c, optimize=saved).multiply_adds == saved["multiply_adds"]


@pytest.mark.parametrize(
    "damage",
    [
        {"sliced_labels": ["z"]},
        {"sliced_labels": 7},
        {"sliced_labels": ["z"], "labels": [*"ijklz"]},
        {"sliced_labels": [["i"]]},
        {"sliced_labels": ["i"], "slice_widths": [0]},
        {"sliced_labels": ["i"], "slice_widths": [1, 2]},
        {"sliced_labels": ["i"], "slice_widths": ["1"]},
    ],
)
def test_damaged_slices_are_refused(damage):
    shapes = [(4, 4)] * 3
    with pytest.raises(einfold.PathError, match=r"damaged|a label that this one lacks"):
        einfold.plan(CHAIN, *shapes, optimize=einfold.plan(CHAIN, *shapes).to_dict() | damage)


def test_an_operand_on_disk_that_would_all_but_fill_the_limit_is_not_kept_in_memory(tmp_path):
    """The others would be read again for every sliver of the result."""
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "empty.h5", "w") as file:
        operands = [file.create_dataset(name, (8000, 8000), float) for name in "abc"]
        for mebibytes in (500, 520, 540):
            plan = einfold.plan(CHAIN, *operands, memory_limit=mebibytes * 2**20)
            assert count_chunks(plan.to_dict()) < 400
