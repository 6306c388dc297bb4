"""Other libraries' arrays, of which only the elements can cross the wire."""

import dask
import dask.array as da
import numpy as np
import pint
import pytest
import torch

import einfold
from tests.oracle import assert_same

MASKED = np.ma.masked_equal([1.0, -999, 3], -999)
USES = {
    "einsum": lambda client, x: client.einsum("i->", x),
    "einsum_into": lambda client, x: client.get(client.einsum_into("sum", "i->", x)),
    "submit": lambda client, x: client.submit("i->", x).result(),
    "put": lambda client, x: client.get(client.put("x", x)).sum(),
    "run": lambda client, x: client.run(lambda y: y.sum(), x),
    "captured": lambda client, x: client.run(lambda y: einfold.einsum("i,i", y, x), np.ones(3)),
}


@pytest.mark.parametrize("use", USES)
def test_an_operand_that_means_more_than_its_elements_is_refused(client, use):
    for operand, cause in [
        (MASKED, r"\.filled\(0\)"),
        (da.from_array(MASKED, asarray=False), r"\.filled\(0\)"),
        (pint.Quantity(np.ones(3), "km"), "units"),
    ]:
        with pytest.raises(einfold.EinfoldError, match=cause):
            USES[use](client, operand)
    assert USES[use](client, np.ma.array([1.0, 2, 3])) == USES[use](client, da.arange(1.0, 4)) == 6


def test_a_dask_array_is_computed_once_to_be_sent_and_never_to_be_planned(client):
    loads = []
    lazy = da.from_delayed(dask.delayed(lambda: loads.append(1) or np.ones(3))(), (3,), float)
    with dask.config.set(scheduler="synchronous"):
        assert client.plan("i,i", lazy, lazy).multiply_adds == 3 and loads == []
        assert client.einsum("i,i", lazy, lazy) == 3 and loads == [1]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float32], ids=str)
def test_tensors_sum_in_the_dtype_that_pytorch_gives(client, dtype):
    tensor = torch.full((2, 4), 200).to(dtype)
    for equation in ("ij->i", "ij->ji"):
        wanted = torch.einsum(equation, tensor).numpy()
        assert_same(client.einsum(equation, tensor), wanted)
        assert_same(client.submit(equation, tensor).result(), wanted)
