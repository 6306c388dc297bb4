import numpy as np
import pytest
import tensorly
from tensorly.decomposition import parafac, tucker

import einfold


@pytest.mark.parametrize(("decompose", "rank"), [(parafac, 3), (tucker, [2, 3, 2])])
def test_decompositions_are_the_same(decompose, rank):
    tensor = np.random.default_rng(0).random((9, 10, 11))
    want = decompose(tensor, rank, n_iter_max=8, random_state=0).to_tensor()
    theirs = tensorly.backend.current_backend().einsum
    einfold.integrations.tensorly.install()
    try:
        assert tensorly.backend.current_backend().einsum is einfold.einsum
        assert tensorly.tenalg.get_backend() == "einsum"
        got = decompose(tensor, rank, n_iter_max=8, random_state=0).to_tensor()
        assert tensorly.tenalg.mode_dot(tensor, np.ones((3, 11)), -1).shape == (9, 10, 3)
    finally:
        einfold.integrations.tensorly.uninstall()
    np.testing.assert_allclose(got, want)
    assert tensorly.backend.current_backend().einsum is theirs
    assert tensorly.tenalg.get_backend() == "core"
