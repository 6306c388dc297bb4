import asyncio
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load

import einfold
from einfold.program.primitive import manifest
from tests.oracle import BFLOAT16
from tests.serving import BINARY, binary_request, problem, until

RNG = np.random.default_rng(0)
A, X = RNG.normal(size=(3, 4)), RNG.normal(size=4)


def layer(weights, x):
    y = np.tanh(weights @ x)
    return y, {"positive": y > 0, "total": (y * np.arange(3)).sum()}


def request(function, *arrays, **members):
    program = json.loads(einfold.Program.trace(function, *arrays).to_json())
    return {"program": program, "operands": [x.tolist() for x in arrays], **members}


def assert_is_the_layer(result):
    (y, more), (expected, expected_more) = result, layer(A, X)
    assert_allclose(y, expected, strict=True)
    assert_array_equal(more["positive"], expected_more["positive"], strict=True)
    assert type(more["total"]) is np.float64
    assert_allclose(more["total"], expected_more["total"])


def test_a_function_or_a_program_runs_in_one_request_on_arrays_and_handles(server, client):
    resident = client.put("weights", A)
    before = server.metric("requests_total", route="/v1/programs")
    assert_is_the_layer(client.run(layer, A, X))
    assert_is_the_layer(client.run(layer, resident, X, backend="numpy", optimize="greedy"))
    assert_is_the_layer(client.run(einfold.Program.trace(layer, resident, X), resident, X))
    until(lambda: server.metric("requests_total", route="/v1/programs") == before + 3)

    async def run():
        async with einfold.AsyncClient(server.url) as other:
            return await other.run(layer, resident, X)

    assert_is_the_layer(asyncio.run(run()))


def test_outputs_of_every_width_arrive_aligned_and_writable(client):
    def mixed(z, rate):
        return [z.real > 0, z * rate, z[:0], z.real.astype(BFLOAT16), z.astype(np.complex64) * rate]

    z = X[:3] + 1j
    for got, expected in zip(client.run(mixed, z, 0.5), mixed(z, 0.5), strict=True):
        assert_array_equal(got, expected, strict=True)
        assert got.flags.aligned and got.flags.writeable


def test_any_language_can_send_a_program_in_json_or_safetensors(server):
    document = request(layer, A, X)
    y, positive, total = server.http.post("/v1/programs", json=document).json()["outputs"]
    assert_allclose(y["data"], np.tanh(A @ X))
    assert (positive["dtype"], total["shape"]) == ("bool", [])
    body = binary_request({"a": A, "x": X}, program=document["program"])
    reply = server.http.post("/v1/programs", content=body, headers=BINARY)
    assert_allclose(load(reply.content)["0"], np.tanh(A @ X))

    path = server.http.post("/v1/jobs", json=document).headers["location"]
    until(lambda: server.http.get(path).json()["state"] == "done")
    assert server.http.get(f"{path}/result").json()["outputs"] == [y, positive, total]


def test_a_nested_list_takes_the_dtype_of_its_input(server):
    document = request(np.multiply, np.ones(2, np.float32), np.ones(2, np.int8))
    reply = server.http.post("/v1/programs", json=document | {"operands": [[1, 2], [3.0, 4]]})
    assert reply.json()["outputs"] == [{"shape": [2], "dtype": "float32", "data": [3, 8]}]
    reply = server.http.post("/v1/programs", json=document | {"operands": [[1, 2], [3.5, 4]]})
    assert "int8 cannot hold" in problem(reply, 422)["detail"]


def test_mistakes_raise_what_a_local_call_would(server, client):
    with pytest.raises(einfold.IndexingError, match="index 4 is out of range"):
        client.run(einfold.take, X, np.array([4]))
    program, stale = einfold.Program.trace(layer, A, X), client.put("x", X)
    client.put("x", A)
    with pytest.raises(einfold.ShapeError, match=r"input 1 is float64\[3, 4\]"):
        client.run(program, A, stale)
    with pytest.raises(einfold.DeviceError, match="'cuda' is off"):
        client.run(lambda x: einfold.einsum("i,i", x, x, backend="cuda"), X)
    with pytest.raises(einfold.OptionError, match="no option 'semiring'"):
        client.run(program, A, X, semiring="log")
    document = request(layer, A, X)
    short = server.http.post("/v1/programs", json=document | {"operands": [1]})
    assert "takes 2 operand(s)" in problem(short, 422)["detail"]
    document["program"]["steps"][0]["primitive"] = "print"
    refusal = problem(server.http.post("/v1/programs", json=document), 422)
    assert refusal["type"].endswith(":program")
    assert "unknown primitive 'print'" in refusal["detail"]


def test_the_limits_apply_to_the_whole_graph(start_server):
    server = start_server(
        max_multiply_adds=1e7,
        max_memory_bytes="1MiB",
        max_program_steps=60,
        max_exhaustive_operands=2,
    )
    matrix, long = np.eye(100), np.ones(10_000)

    def powers(count):
        def function(a):
            result = a
            for _ in range(count):
                result = result @ a
            return result

        return function

    def refused_by(function, *operands, **options):
        with pytest.raises(einfold.LimitError) as raised:
            server.client.run(function, *operands, **options)
        return raised.value.limit

    assert_array_equal(server.client.run(powers(5), matrix), matrix)
    assert refused_by(powers(15), matrix) == "max_multiply_adds"
    assert refused_by(powers(61), np.eye(2)) == "max_program_steps"
    assert refused_by(lambda x: np.broadcast_to(x, (10**9, 4)).max(), X) == "max_multiply_adds"
    assert refused_by(lambda x: np.broadcast_to(x, (10**9, 4)), X) == "max_memory_bytes"
    # Twenty values fit one after another, and not side by side.
    unfused = {"backend": "numpy"}
    assert (
        server.client.run(lambda x: sum((x + n).sum() for n in range(20)), long, **unfused) == 21e5
    )
    limit = refused_by(lambda x: sum([x + n for n in range(20)]).sum(), long, **unfused)
    assert limit == "max_memory_bytes"
    cube = einfold.Program.trace(lambda x: einfold.einsum("i,i,i", x, x, x), X)
    assert refused_by(cube, X, optimize="optimal") == "max_exhaustive_operands"
    assert server.metric("memory_bytes") == 0


def test_the_capabilities_hold_the_manifest(client):
    primitives = client.capabilities()["primitives"]
    assert primitives == manifest() and "supported" in primitives["einsum"].values()
