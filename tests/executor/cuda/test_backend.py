import pytest

import einfold
from tests.conftest import has_gpu


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_asking_for_cuda_without_a_gpu_says_what_is_missing():
    with pytest.raises(einfold.DeviceError, match="needs an NVIDIA GPU"):
        einfold.einsum("i,i->", [1.0], [2.0], backend="cuda")
