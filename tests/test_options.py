import numpy as np
import pytest

import einfold
from einfold.options import read_options


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [
        ("2GiB", 2**31),
        (" 1.5 gib ", 3 * 2**29),
        ("500 MB", 500_000_000),
        ("64k", 64_000),
        ("4096", 4096),
        ("1e6 B", 10**6),
        (2e9, 2 * 10**9),
        (np.int32(77), 77),
        (None, None),
    ],
)
def test_a_memory_limit_is_a_number_or_a_size(given, nbytes):
    assert read_options({"memory_limit": given}).memory_limit == nbytes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (
            "memory_limit",
            ["lots", "", "-1GiB", "0 B", "1,5GB", "9" * 400, 0, -1, np.nan, True, [1]],
        ),
        ("max_size", [0, -4, np.inf, "2**30", True]),
        ("time_limit", [0, -1, np.nan, np.inf, "10", True]),
        ("seed", [-1, 0.5, "1", True]),
        ("progress", ["yes", 1]),
        ("executor", [4, "threads"]),
    ],
)
def test_a_bad_value_is_refused_by_its_options_name(name, values):
    for value in values:
        with pytest.raises((einfold.OptionError, einfold.ArgumentError), match=name):
            einfold.einsum("i,i", [1], [1], **{name: value})


@pytest.mark.parametrize("name", ["memory_limit", "max_size", "seed"])
def test_a_number_of_any_size_is_taken_or_refused_in_a_short_message(name):
    call = ("ij,jk,kl->il", (9, 2), (2, 9), (9, 2))
    assert einfold.plan(*call, time_limit=0.01, **{name: 10**5000}).multiply_adds == 72
    with pytest.raises(einfold.OptionError, match=rf"{name}.* about -1e5000$"):
        einfold.plan(*call, **{name: -(10**5000)})


@pytest.mark.parametrize("others", [{}, {"sizes": {}}])
@pytest.mark.parametrize(
    ("name", "good", "bad"), [("optimize", True, 1), ("seed", 1, 1.0), ("progress", False, 0)]
)
def test_a_bad_value_is_refused_after_a_good_one_that_it_equals(name, good, bad, others):
    einfold.einsum("i,i", [1], [1], **{name: good}, **others)
    with pytest.raises(einfold.ArgumentError, match=name):
        einfold.einsum("i,i", [1], [1], **{name: bad}, **others)
