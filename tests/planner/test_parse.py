import numpy as np
import pytest

import einfold
from einfold.engine.arguments import read_call
from einfold.planner.parse import Equation, parse


@pytest.mark.parametrize(
    ("text", "explicit"),
    [
        ("ij,jk", "ij,jk->ik"),
        ("bZ,aY", "bZ,aY->YZab"),
        ("ii", "ii->"),
        ("i...,j", "i...,j->...ij"),
        (" i j ,\tj k\n- > i . . . k", "ij,jk->i...k"),
        ("[batch]x,[ x ][out]", "[batch]x,x[out]->[batch][out]"),
        ("×\u2003,\u20030", "×\u2003,\u20030->0×"),
        ("[ 2 * x + k - 1 ][-y+3*2][2][z*1]->x", "[2*x+k-1][-y+6][2][z+0]->x"),
        ("[x+1+x-3*k]->[k+x]", "[2*x-3*k+1]->[k+x]"),
        ("", "->"),
        (",i", ",i->i"),
    ],
)
def test_the_output_is_made_explicit(text, explicit):
    assert str(parse(text)) == explicit


def test_text_is_never_normalised():
    assert parse("\u00c5\u212b").output == ("\u00c5", "\u212b")


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("ij,j%->i", 5, "'%' is not a label"),
        ("i..j", 2, "not part of '...'"),
        ("...i...", 5, "a second '...'"),
        ("ij->i->j", 6, "not allowed in the output"),
        ("ij->i,j", 6, "not allowed in the output"),
        ("ij-i", 3, "not part of '->'"),
        ("i[batch,j", 2, "never closed"),
        ("i]", 2, "never opened"),
        ("i[]", 2, "must hold a name"),
        ("i[x+k]", 2, "needs '->'"),
        ("[2x+k]->x", 2, "as in 2*x"),
        ("[x*k]->x", 4, "cannot multiply two labels"),
        ("[x+]->x", 4, "is missing"),
        ("[x+-1]->x", 4, "is missing"),
        ("[*x]->x", 2, "is missing"),
        ("[x k]->x", 4, "'+', '-' or '*' is missing"),
        ("[x/2]->x", 2, "'x/2' is neither a name nor an integer"),
        ("[x+0.5]->x", 4, "'0.5' is neither"),
        (f"[x+{'9' * 5000}]->x", 4, "18 digits"),
    ],
)
def test_a_mistake_is_pointed_at(text, column, cause):
    with pytest.raises(einfold.EquationError) as raised:
        parse(text)
    message, _, pointer = str(raised.value).splitlines()
    assert cause in message
    assert f"column {column}" in message
    assert pointer.index("^") == column + 1


def test_a_mistake_in_a_long_equation_is_shown_in_an_excerpt():
    with pytest.raises(einfold.EquationError, match="column 30001") as raised:
        parse("ab," * 10_000 + "%")
    assert len(str(raised.value)) < 200


def test_interleaved_labels_may_be_any_hashable_value():
    equation, operands = _interleaved(1.0, [("x", 1), None], 2.0, [None, 2.5], [2.5, ("x", 1)])
    assert equation == Equation(((("x", 1), None), (None, 2.5)), (2.5, ("x", 1)))
    assert operands == (1.0, 2.0)


def test_interleaved_integers_sort_by_value():
    equation, _ = _interleaved(1.0, [100, np.int64(9), ..., -1])
    assert equation.output == (..., -1, 9, 100)


def test_labels_without_an_order_need_an_explicit_output():
    with pytest.raises(einfold.EquationError, match="give the output"):
        _interleaved(1.0, [1, "a"])


def _interleaved(first, *others):
    return read_call(first, others)
