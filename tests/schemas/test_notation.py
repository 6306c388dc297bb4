import random
import re

import pytest

import einfold
from einfold.schemas.notation import read_equation, read_optimize, read_shapes, shapes_by_label

CHAIN = [(1000, 20), (20, 1000), (1000, 50)]


def shapes_of(equation, text):
    shapes, sizes = read_shapes(text)
    return shapes or shapes_by_label(read_equation(equation), sizes).shapes


@pytest.mark.parametrize(
    "text",
    [
        "1000x20 20x1000 1000x50",
        "1000 × 20,\u00a020 X 1000,1000*50",
        "1000, 20; 20, 1000; 1000, 50",
        "1000 20; 20 1000; 1000 50;",
        "1000\t20\r\n20\t1000\r\n\r\n1000\t50\r\n",
        "1000,20 20,1000 1000,50",
        "(1000, 20) [20 1000] 1000x50",
        "1000,20 20x1000 (1_000, 50,)",
        "[(1000, 20),\n (20,\n 1000),\n (1000, 50)]",
        "[1000x20, 20x1000, 1000x50]",
        "torch.Size([1000, 20]), torch.Size([20, 1000]), torch.Size([1000, 50])",
        "i=1,000 j=20 k=1,000 l=50",
        "i=1,000,j=20,k=1000,l=50,i=1000",
        "i = 1000; [j]: 20\nk= 1_000, l =50",
        "{'i': 1000, \"j\": 20, 'k': 1000, 'l': 50}",
        "i=1000 1000x20 j=20, (20, 1000) 1000,50",
    ],
)
def test_shapes_are_read_as_people_type_them(text):
    assert shapes_of("ij,jk,kl", text) == CHAIN


@pytest.mark.parametrize("text", ["9x8 () 8", "(9, 8), (), (8,)", "9,8; (); 8", "i=9 j=8"])
def test_a_scalar_keeps_its_place(text):
    assert shapes_of("ij,,j", text) == [(9, 8), (), (8,)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("i=9 j=20 k=7 j=30", "label 'j' is given both '20' and '30'"),
        ("i=10 * 100 j=8 k=7", "given '10 * 100', which is not a length"),
        ("i=10 x 100 j=8 k=7", "given '10 x 100', which is not a length"),
        ("i=1 000 j=8 k=7", "given '1 000'"),
        ("i=1.000 j=8 k=7", "given '1.000'"),
        ("i=10,00 j=8 k=7", "given '10,00'"),
        ("i=9 j=8 k=7 and so on", "given '7 and so on'"),
        ("i=j=8 k=7", "label 'i' is given 'j=8'"),
        ("i= j=8 k=7", "label 'i' is given no length"),
        ("I=9 j=8 k=7", "'I' is given a size, but is not in the equation; did you mean 'i'?"),
        ("1,000x8 8x7", "write 1000 for 1,000"),
        ("(1,000, 8) (8, 7)", "write 1000 for 1,000"),
        ("(9, 8) (8, 7) seven", "'seven' is not a shape"),
        ("(9, 8) (8, 7", "brackets do not match"),
        ("(9, 8] (8, 7)", "brackets do not match"),
        ("9x8 8x7)", "brackets do not match"),
        ("9x8 (8, -7)", "'(8, -7)' is not a shape"),
        ("9x8 8x" + "7" * 19, "is not a shape"),
    ],
)
def test_what_cannot_be_read_is_named(text, cause):
    with pytest.raises(einfold.EinfoldError, match=re.escape(cause)):
        shapes_of("ij,jk", text)


def test_no_number_is_dropped_or_made_up():
    rng, accepted = random.Random(0), 0
    pieces = ["2", "30", "456", *"x,;() ", " ", "[", "]", "*", ".", "-", "\n"]
    for _ in range(5000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 7)))
        try:
            shapes, _ = read_shapes(text)
        except einfold.ShapeError:
            continue
        accepted += 1
        assert [str(n) for shape in shapes for n in shape] == re.findall(r"[-.\d]+", text)
    assert accepted > 500


@pytest.mark.parametrize(
    ("equation", "text", "length", "left"),
    [
        ("[x+k],k->x", "x=10 k=3", 12, {"x": 10}),
        ("[x+k-1],k->x", "x=10 k=3", 10, {"x": 10}),
        ("[2*x+k-1],k->x", "x=5 k=3", 10, {"x": 5}),
        ("[x-k],k->x", "x=12 k=3 [-k + x]=10", 10, {"x": 12}),
        ("[x+k],k->x", "[x+k]=10 k=3", 10, {}),
        ("x,k->[x+k]", "x=10 k=3 [x+k]=11", 10, {"k+x": 11}),
    ],
)
def test_a_window_is_sized_by_its_labels_or_by_name(equation, text, length, left):
    typed = shapes_by_label(read_equation(equation), read_shapes(text).sizes)
    assert typed == ([(length,), (3,)], left)
    einfold.plan(equation, *typed.shapes, sizes=typed.sizes)


def test_a_path_is_read_whole_or_refused():
    for text in ("(1, 2), (0, 1)", "[[1,2],[0,1]]", "['einsum_path', (1, 2), (0, 1)]", "1,2 0,1"):
        assert read_optimize(text) == [(1, 2), (0, 1)]
    assert [read_optimize(x) for x in ("Left to right", "True", " dp ")] == [False, True, "dp"]
    for text, cause in [("(1,2),(0,x)", "'x' is not a position"), ("(1,2),(0,1", "not a path")]:
        with pytest.raises(einfold.PathError, match=cause):
            read_optimize(text)
