import json
import shlex
from pathlib import Path

import pytest

import einfold


def planned(command, *words):
    status, out, err = command("plan", "--json", *words)
    assert (status, err) == (0, "")
    return json.loads(out)


def test_a_plan_is_a_table_or_data(command):
    want = einfold.plan("ij,jk->ik", (9, 8), (8, 7))
    assert command("plan", "ij,jk->ik", "9x8", "8x7") == (0, f"{want}\n", "")
    assert planned(command, "ij,jk->ik", "9x8", "8x7") == want.to_dict()


def test_a_split_axis_is_as_long_as_its_labels_make_it(command):
    want = einfold.plan("i(jk),j->(ik)", (9, 8), (2,)).to_dict()
    assert planned(command, "i(jk),j->(ik)", "i=9", "j=2", "k=4") == want
    assert planned(command, "i(jk),j->(ik)", "a.npy", "2")["output"] == want["output"]


@pytest.mark.parametrize(
    "typed",
    [
        "9,8 8,7",
        "'(9, 8)' '[8, 7]'",
        r"\(9, 8\) \(8, 7\)",
        "'[(9, 8), (8, 7)]'",
        "'9 x 8' 8×7",
        "9x8, 8X7",
        "'9,8 8,7'",
        "i=9 j=8 k=7",
        "k=7,[i]=9 'j = 8'",
        "--sizes i=9,j=8,k=7 --optimize \"['einsum_path', (0, 1)]\"",
        "a.npy b.npy",
        "a.npy 8x7 i=9",
    ],
)
def test_shapes_can_be_typed_in_many_ways(command, typed):
    plan = planned(command, "ij,jk->ik", *shlex.split(typed))
    assert [operand["shape"] for operand in plan["operands"]] == [[9, 8], [8, 7]]


def test_vectors_and_scalars_have_shapes(command):
    plan = planned(command, "i,j,->", "(3,)", "4", "()", "--dtype", "float32")
    forms = [(operand["shape"], operand["dtype"]) for operand in plan["operands"]]
    assert forms == [([3], "float32"), ([4], "float32"), ([], "float32")]


def test_the_options_reach_the_planner(command):
    chain = "ij,jk,kl->il", "i=64", "j=64", "k=64", "l=64"
    assert planned(command, *chain, "--optimize", "[(1,2),(0,1)]")["path"] == [[1, 2], [0, 1]]
    sliced = planned(command, *chain, "--max-size", "1e3", "--semiring", "log")
    assert sliced["slice_count"] > 1
    Path("plan.json").write_text(json.dumps(sliced))
    assert planned(command, *chain, "--optimize=plan.json")["slice_count"] == sliced["slice_count"]
    window = "[x+k-1],k->x", "10", "3", "--sizes", "x=10", "--boundary", "x=clamp"
    assert planned(command, *window)["output"]["shape"] == [10]
    assert planned(command, "[x+k],k->x", "[x+k]=10", "k=3")["output"]["shape"] == [8]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("ij,jk 9x8 7x7", "label 'j' has size 8 in operand 0 but size 7"),
        ("ij,j!k 9x8 8x7", "'!' is not a label, at column 5"),
        ("ij,jk- 9x8 8x7", "put it in quotes"),
        ("ij,jk 9x8", "2 operand(s), but 1"),
        ("ij,jk 9x 8x7", "'9x' is not a shape"),
        ("ij,jk 9,,8 8x7", "'9,,8' is not a shape"),
        ("ij,jk 9.5x8 8x7", "'9.5x8' is not a shape"),
        ("ij,jk 9by8 8x7", "'9by8' is not a shape"),
        ("ij,jk 9x-8 8x7", "'9x-8' is not a shape"),
        ("ij,jk '(9,8' 8x7", "is not a shape"),
        ("ij,jk i=9 j=8", "label 'k' has no size"),
        ("ij,jk i=9 j=8 k=7 z=1", "'z'"),
        ("ij,jk i=9 j=8 k=7 i=2", "both '9' and '2'"),
        ("ij,jk i=9 j=8 k=many", "not a length"),
        ("...j j=8", "give each shape"),
        ("ij,jk 9x8 c.npy", "cannot read 'c.npy': No such file"),
        ("ij,jk 9x8 8x7 --minimize cost", "minimize must be one of"),
        ("ij,jk 9x8 8x7 --optimize a.npy", "is not a plan"),
        ("ij,jk 9x8 8x7 --jsno", "No such option"),
        ("ij,jk 1,000x8 8x7", "'1,000x8' is not a shape"),
        ("ij,jk→ik 9x8 8x7", "write the arrow"),
        ("ij,jk 12:31.npy 8x7", "cannot read '12:31.npy'"),
        ("ij,jk n=1.npy 8x7", "cannot read 'n=1.npy'"),
        ("", "Missing argument"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(command, typed, cause):
    status, out, err = command("plan", *shlex.split(typed))
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert err.startswith("einfold: ")
    assert cause in err
