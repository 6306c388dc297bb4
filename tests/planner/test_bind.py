import re

import pytest

import einfold


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk", [(2, 3), (4, 5)], "label 'j' has size 3 in operand 0 but size 4 in operand 1"),
        ("j,j,j", [(1,), (3,), (0,)], "label 'j' has size 3 in operand 1 but size 0 in operand 2"),
        ("...,...", [(2, 3), (4, 3)], "axis -2 of the ellipsis has size 2 in operand 0 but size 4"),
        ("x,ii", [(2,), (1, 3)], "diagonal of operand 1, whose axes have sizes 1 and 3"),
        ("ii", [(0, 3)], "sizes 0 and 3"),
        ("[batch]j", [(2,)], "operand 0 has shape (2,), but its term '[batch]j' needs 2 axes"),
        ("i...j", [(2,)], "needs at least 2 axes"),
        ("i,j", [(2,)], "the equation has 2 operand(s), but 1 were given"),
        ("i", [(-1,)], "negative length"),
    ],
)
def test_a_shape_error_names_the_operand_the_label_and_both_sizes(equation, shapes, message):
    with pytest.raises(einfold.ShapeError, match=re.escape(message)):
        einfold.plan(equation, *shapes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": ["f8", "U3"]}, "operand 1 has dtype <U3"),
        ({"dtypes": "m8[s]"}, "operand 0 has dtype timedelta64"),
        ({"dtypes": "float65"}, "'float65' is not a dtype"),
        ({"dtypes": ["f4", "c8"], "dtype": "f8"}, "operand 1 cannot be cast from complex64"),
        ({"dtypes": ["f4", "f8"], "casting": "no"}, "operand 0 cannot be cast from float32"),
    ],
)
def test_a_dtype_error_names_the_operand_and_the_dtype(options, message):
    with pytest.raises(einfold.DTypeError, match=re.escape(message)):
        einfold.plan("i,i", (2,), (2,), **options)


def test_a_label_is_summed_once_no_other_operand_has_it_at_full_size():
    plan = einfold.plan("ij,jk,j->ik", (50, 60), (60, 70), (1,))
    assert plan.multiply_adds <= 50 * 60 * 70 + 50 * 70
    assert all(len(step["batch"] + step["rows"] + step["columns"]) <= 2 for step in plan.steps)


def test_labels_of_one_operand_are_summed_before_the_product():
    plan = einfold.plan("nlp,nlq->n", (30, 100, 50), (30, 100, 50))
    assert [step["summed"] for step in plan.steps] == [["p"], ["q"], ["l"]]
    assert (plan.path, plan.multiply_adds) == ([(0, 1)], 30 * 100)


def test_labels_are_sorted_into_groups():
    (step,) = einfold.plan("bik,kjb->jbi", (2, 3, 4), (4, 5, 2)).steps
    groups = [step[group] for group in ("batch", "rows", "columns", "summed")]
    assert groups == [["b"], ["i"], ["j"], ["k"]]
