"""Results that stay on the server, and functions that close over resident tensors."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold
from tests.serving import PRODUCT, problem, until

MATRIX = np.random.default_rng(0).random((5, 5))
START = np.ones(5)


def power_step(matrix, x):
    y = einfold.einsum("ij,j->i", matrix, x)
    return {"x": y / y.max(), "growth": y.max()}


def test_an_iteration_keeps_its_vector_on_the_server_and_returns_a_number(client):
    matrix, x = client.put("matrix", MATRIX), client.put("x", START)
    into = {"x": x, "growth": None}
    for turn in range(20):
        call = client.submit if turn == 10 else client.run
        step = call(lambda x: power_step(matrix, x), x, into=into)
        step = client.job(step.id).result() if turn == 10 else step
        assert step["x"] == x
    assert_allclose(step["growth"], abs(np.linalg.eigvals(MATRIX)).max())
    assert_allclose(MATRIX @ client.get(x), step["growth"] * client.get(x))
    assert [handle.name for handle in client.tensors()] == ["matrix", "x"]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: a @ x + x @ a.T - 2 * a[0],
        lambda a, x: np.exp(-a).sum(0) * x / (1 + a).max(),
        lambda a, x: np.where((a > 0.5) & (a != a.T) | (x == a), x, a),
        lambda a, x: np.concatenate([a, a])[len(a) - a.ndim] + MATRIX @ a @ x,
        lambda a, x: einfold.einsum("ij,jk->ik", a, a, semiring="max-plus") @ x,
        lambda a, x: einfold.grad(lambda y: ((a @ y) ** 2).sum())(x),
        lambda a, x: einfold.jit(lambda y: np.tanh(a @ y))(x) + einfold.jit(np.dot)(a, x),
        lambda a, x: einfold.vmap(lambda row: row @ x)(a),
    ],
)
def test_a_function_computes_with_a_handle_as_with_its_array(client, function):
    handle = client.put("a", MATRIX)
    assert_allclose(client.run(lambda x: function(handle, x), START), function(MATRIX, START))


def test_a_function_sees_the_value_that_its_handle_has_at_each_call(client):
    def product(x):
        return handle @ x

    for scale in (1, 2):
        handle = client.put("a", scale * MATRIX)
        assert_allclose(client.run(product, START), scale * MATRIX @ START)
    client.put("a", np.ones(3))
    with pytest.raises(einfold.ShapeError, match="traced for"):
        client.run(product, START)


def test_names_that_do_not_suit_the_results_store_nothing(client):
    for into, error, message in [
        ("x", einfold.ArgumentError, "into must match a dict"),
        ({"x": "a", "growth": "a"}, einfold.ArgumentError, "'a' to 2 outputs"),
        ({"x": "a", "growth": 3}, einfold.RequestError, "cannot name a tensor"),
    ]:
        for call in (client.run, client.submit):
            with pytest.raises(error, match=message):
                call(power_step, MATRIX, START, into=into)
    kept = client.put("kept", START)
    with pytest.raises(einfold.IndexingError):
        client.submit(einfold.take, START, np.array([9]), into=kept).result()
    assert client.tensors() == [kept] and (client.get(kept) == START).all()


def test_in_json_a_stored_output_is_described_in_its_place(server, client):
    def result_of(request):
        path = server.http.post("/v1/jobs", json=request).headers["location"]
        until(lambda: server.http.get(path).json()["state"] == "done")
        return server.http.get(f"{path}/result").json()

    described = {"name": "c", "shape": [2, 1], "dtype": "int64", "nbytes": 16}
    assert result_of(PRODUCT | {"into": "c"}) == described
    program = json.loads(einfold.Program.trace(lambda c: (-c, c.sum()), client.get("c")).to_json())
    request = {"program": program, "operands": [{"ref": "c"}], "into": ["c", None]}
    for reply in (result_of(request), server.http.post("/v1/programs", json=request).json()):
        assert (reply["outputs"][0], abs(reply["outputs"][1]["data"][0])) == (described, 56)
    assert client.get("c").tolist() == [[17], [39]]
    refusal = problem(server.http.post("/v1/programs", json=request | {"into": ["c"]}), 422)
    assert "2 output(s)" in refusal["detail"]
