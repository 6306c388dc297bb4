"""Sparse tensors on a server: resident, as operands and as results."""

import json

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from safetensors.numpy import load, save

import einfold
from tests.adapters.sparse.oracle import (
    DENSE,
    dense_and_present,
    expected,
    layer,
    messy,
    random_call,
)
from tests.serving import BINARY, problem

LISTED = {"shape": [2, 3], "dtype": "float64", "indices": [[1, 0], [2, 0]], "data": [5, 7]}


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "index"),
    [
        ((7, 5), "csr", "f8", np.int32),
        ((7, 5), "csc", "c16", np.int64),
        ((3, 4, 5), "coo", "?", np.int32),
        ((0, 4), "csr", "f4", np.int32),
    ],
)
def test_a_sparse_tensor_comes_back_as_it_was_put(client, shape, layout, dtype, index):
    a = messy(np.random.default_rng(0), shape, dtype, layout, index=index)
    handle = client.put("a", a)
    assert (handle.shape, handle.dtype, handle.entries) == (a.shape, a.dtype, a.nnz)
    assert client.tensors() == [handle]
    got = client.get("a")
    assert type(got) is type(a)
    assert_array_equal(got.data, a.data, strict=True)
    assert_array_equal(got.tocoo().coords, a.tocoo().coords)


def test_other_formats_and_libraries_are_stored_as_scipys(client):
    torch = pytest.importorskip("torch")
    for given, kind in (
        (sp.lil_matrix(DENSE), sp.csr_array),
        (torch.tensor(DENSE).to_sparse(), sp.coo_array),
    ):
        got = client.get(client.put("a", given))
        assert type(got) is kind
        assert_array_equal(got.toarray(), DENSE)


def test_random_equations_give_what_a_local_call_does(client):
    rng = np.random.default_rng(1)
    for turn in range(24):
        equation, operands = random_call(rng)
        options = {"semiring": "min-plus" if turn % 4 else "sum-product", "backend": "numpy"}
        given = [client.put("a", operands[0]) if turn % 3 else operands[0], *operands[1:]]
        want = einfold.einsum(equation, *operands, **options)
        got = client.einsum(equation, *given, **options)
        assert type(got) is type(want), equation
        for pair in zip(dense_and_present(got), dense_and_present(want)):
            assert_array_equal(*pair, equation)


def test_a_tensor_far_larger_than_memory_is_contracted_by_its_entries(client):
    far = 10**6
    a = client.put("a", sp.eye_array(far, k=1, format="csr"))
    assert client.einsum("ij,j->i", a, np.arange(far * 1.0))[5] == 6
    square = client.einsum_into("square", "ij,jk->ik", a, a)
    assert (square.shape, square.entries) == ((far, far), far - 2)
    assert client.einsum("ij->", square) == far - 2
    plan = client.plan("ij,jk->ik", a, (far, 8))
    assert (plan.multiply_adds, plan.steps[0]["sparse"]) == (8 * (far - 1), True)


def test_sparse_tensors_and_jobs_outlast_a_restart(start_server):
    server = start_server()
    client, (a, u, v) = server.client, layer(np.random.default_rng(2), "ij,ik,jk->ij", "csr")
    handle, square = client.put("a", a), (a @ a.T).toarray()
    jobs = [
        client.submit("ij,jk->ik", handle, v),
        client.submit("ij,kj->ik", handle, a),
        client.submit("ij,ik,jk->ij", handle, u, v, into="scores"),
        client.submit("ij,kj->ik", handle, handle, into="square"),
    ]
    assert_array_equal(jobs[0].result(), a @ v)
    for is_restarted in False, True:
        assert_array_equal(jobs[1].result().toarray(), square)
        scores = client.get(jobs[2].result())
        assert_array_equal(scores.toarray(), expected("ij,ik,jk->ij", [a, u, v]))
        assert jobs[3].result() == client.tensor("square")
        assert_array_equal(client.get("square").toarray(), square)
        stored = sum(path.stat().st_size for path in server.files())
        assert 0 <= stored - client.capabilities()["storage_bytes"] <= a.nnz * 16 + 4096
        if not is_restarted:
            server.kill()
            server.start()
    assert_array_equal(client.einsum("ij,jk->ik", handle, v), a @ v)


def test_entries_that_meet_more_often_than_estimated_stay_within_the_limits(start_server):
    work = {"max_multiply_adds": 10**7, "max_job_multiply_adds": 2 * 10**7}
    client = start_server(max_memory_bytes="64MiB", max_storage_bytes="1MiB", **work).client

    def hub(count):
        """One full column, so that its product with its transpose has count² entries."""
        rows = np.arange(count)
        return client.put("hub", sp.coo_array((rows + 1.0, (rows, 0 * rows)), (5000, 5000)))

    with pytest.raises(einfold.OutOfMemoryError, match="9,000,000 terms"):
        client.einsum("ij,kj->ik", *[hub(3000)] * 2)
    triangles = "ij,kj,ik->", hub(5000), hub(5000), sp.eye_array(5000, format="csr")
    path = {"optimize": [(0, 1), (0, 1)]}  # It takes no memory for its 25,000,000 terms.
    with pytest.raises(einfold.LimitError, match=r"sparse operands .* max_multiply_adds"):
        client.einsum(*triangles, **path)
    with pytest.raises(einfold.LimitError, match=r"sparse operands .* max_job_multiply_adds"):
        client.submit(*triangles, **path).result()
    with pytest.raises(einfold.LimitError, match="max_storage_bytes"):
        client.einsum_into("square", "ij,kj->ik", *[hub(400)] * 2)
    assert client.einsum("ij,kj->ik", *[hub(400)] * 2).nnz == 400**2
    assert [each.name for each in client.tensors()] == ["hub"]


def test_json_and_the_safetensors_library_can_carry_one(server, client):
    described = server.http.put("/v1/tensors/a", json=LISTED).json()
    assert (described["entries"], described["format"], described["nbytes"]) == (2, "coo", 48)
    reply = server.http.get("/v1/tensors/a", headers={"accept": "application/json"})
    assert reply.json() == LISTED | {"format": "coo"}
    call = {"equation": "ij,ij->ij", "operands": [{"ref": "a"}, LISTED]}
    assert sorted(server.http.post("/v1/einsum", json=call).json()["result"]["data"]) == [25, 49]

    parts = load(server.http.get("/v1/tensors/a").content)
    assert parts["tensor.indices1"].tolist() == [2, 0]
    content = {"version": 1, "sparse": {"tensor": {"shape": [2, 3], "format": "coo"}}}
    body = save(parts, {"einfold": json.dumps(content)})
    assert server.http.put("/v1/tensors/b", content=body, headers=BINARY).status_code == 200
    assert client.get("b").toarray().tolist() == [[7, 0, 0], [0, 0, 5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [[1, 0], [3, 0]]}, "index 3 of axis 1"),
        ({"indices": [[1, -1], [2, 0]]}, "index -1 of axis 0"),
        ({"indices": [[1, 0]]}, "lists of 2, 2 indices"),
        ({"indices": [[1, 0.5], [2, 0]]}, "int64 cannot hold"),
        ({"format": "csr"}, "lists of 3, 2 indices"),
        ({"format": "csr", "indices": [[0, 9, 2], [2, 0]]}, "pointers"),
        ({"shape": [], "indices": []}, "1 to 64 axes"),
    ],
)
def test_a_malformed_one_is_refused_and_not_stored(server, client, change, message):
    assert message in problem(server.http.put("/v1/tensors/a", json=LISTED | change), 422)["detail"]
    call = {"equation": "ij->", "operands": [LISTED | change]}
    assert message in problem(server.http.post("/v1/einsum", json=call), 422)["detail"]
    assert client.tensors() == []


@pytest.mark.parametrize(
    ("sparse", "index", "message"),
    [
        ({"a": {"shape": [2], "format": "coo"}}, "i8", "index 2 of axis 0"),
        ({"a": {"shape": [3], "format": "coo"}}, "u8", "must all be int64"),
        ({"a": {"shape": [3, 3], "format": "coo"}}, "i8", "lacks its part 'a.indices1'"),
        ({"a": {"shape": [3], "format": "csr"}}, "i8", "with two axes"),
        ({"a": [3]}, "i8", "needs a format"),
        (["a"], "i8", "must be an object"),
    ],
)
def test_malformed_parts_are_refused(server, client, sparse, index, message):
    parts = {"a.indices0": np.array([0, 2], index), "a.values": np.ones(2)}
    body = save(parts, {"einfold": json.dumps({"version": 1, "sparse": sparse})})
    reply = server.http.put("/v1/tensors/a", content=body, headers=BINARY)
    assert reply.status_code in (400, 422)
    assert message in reply.json()["detail"]
    assert client.tensors() == []


def test_what_takes_only_dense_tensors_says_so(client):
    a = client.put("a", sp.csr_array(DENSE))
    with pytest.raises(einfold.ArgumentError, match="input 0 is sparse"):
        client.run(lambda x: x.sum(), a)
    with pytest.raises(einfold.ArgumentError, match="no sparse operand"):
        client.scaled_einsum("ij->", a)


def test_a_remote_function_can_close_over_a_local_sparse_array(client):
    a, x = sp.csr_array(DENSE), np.arange(6.0)
    assert_array_equal(client.run(lambda x: einfold.einsum("ij,j->i", a, x) + 1, x), a @ x + 1)
