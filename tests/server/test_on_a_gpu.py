"""Each kind of work on a server that was started with `--backend cuda`."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from tests.serving import Server

pytestmark = pytest.mark.gpu
A = np.random.default_rng(0).random((60, 60))
CLIQUE = "ab,ac,ad,bc,bd,cd->"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = {"backend": "cuda", "max_memory_bytes": "64MiB", "checkpoint_seconds": 0.01}
    with Server(tmp_path_factory.mktemp("cuda"), **settings) as server:
        yield server.client


def test_sparse_and_scaled_calls_programs_and_sliced_jobs(client):
    a, weights = client.put("a", A), sp.csr_array(A * (A > 0.9))
    assert_allclose(client.einsum("ij,jk->ik", client.put("weights", weights), a), weights @ A)
    mantissa, exponent = client.scaled_einsum("ij,jk,ki->", *[A * 2.0**900] * 3)
    assert_allclose(np.ldexp(mantissa, exponent - 2700), np.trace(A @ A @ A))
    kept, total = client.run(lambda x: (np.tanh(a @ x), x.sum()), a, into=("kept", None))
    assert_allclose(client.get(kept), np.tanh(A @ A))
    assert_allclose(total, A.sum())
    job = client.submit(CLIQUE, *[a] * 6, max_size=60**2)
    assert_allclose(job.result(), np.einsum(CLIQUE, *[A] * 6))
    assert job.progress().slice_count > 1
