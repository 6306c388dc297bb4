"""Requests and jobs that want the same memory, cache or workers."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.numpy
from opt_einsum.testing import rand_equation

import einfold
from einfold.server import budget
from einfold.server.budget import Budget, Reservation
from tests.serving import JSON, Server, binary_request, endless_request, problem, read_reply, until

MIB = 2**20


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    settings = {
        "max_memory_bytes": "8MiB",
        "max_cache_bytes": "12MiB",
        "max_storage_bytes": "32MiB",
        "max_running": 1,
        "max_search_seconds": 600,
    }
    with Server(tmp_path_factory.mktemp("shared"), **settings) as server:
        server.client = server.connect(retries=0)
        yield server


def summing(nbytes):
    return binary_request({"a": np.ones(nbytes // 8)}, equation="i->")


def test_a_large_job_is_not_overtaken_for_ever(shared):
    body = summing(3 * MIB)
    with shared.partial_request("POST", "/v1/einsum", body, 1000) as first:
        until(lambda: shared.metric("memory_bytes"))
        job = shared.client.submit("i->", np.ones(6 * MIB // 8))
        until(lambda: shared.metric("waiting"))
        time.sleep(budget._OVERTAKING_SECONDS)
        assert shared.client.einsum("i->", np.ones(MIB // 8)) == MIB // 8  # It fits beside the job.
        with shared.partial_request("POST", "/v1/einsum", body, 1000) as second:
            until(lambda: shared.metric("waiting") == 2, 10)
            first.sendall(body[1000:])
            assert job.result(30) == 6 * MIB // 8
            second.sendall(body[1000:])
            assert read_reply(first)[0] == read_reply(second)[0] == 200


def test_light_reservations_and_holders_that_the_oldest_waits_for_still_go_ahead(monkeypatch):
    monkeypatch.setattr(budget, "_OVERTAKING_SECONDS", -1)

    async def contend():
        memory, order = Budget("memory", 100, light=2), []

        async def use(name, reservation, amount):
            with reservation:
                await reservation.resize(amount)
                order.append(name)

        holder = Reservation(memory, 5)
        await holder.resize(10)
        await asyncio.gather(
            use("oldest", Reservation(memory, 5), 100),
            use("newcomer", Reservation(memory, 5), 20),
            use("light", Reservation(memory, 5), 2),
            use("holder", holder, 50),
        )
        return order, memory.used

    assert asyncio.run(contend()) == (["light", "holder", "oldest", "newcomer"], 0)


def test_a_tensor_that_others_keep_out_of_the_cache_is_refused_only_for_now(shared):
    client, length = shared.client, 9 * MIB // 8
    pinned, other = (client.put(name, np.ones(length)) for name in ("pinned", "other"))
    operands = [{"ref": "pinned"}, {"tensor": "x"}]
    body = binary_request({"x": np.ones(2)}, equation="i,j->", operands=operands)
    with shared.partial_request("POST", "/v1/einsum", body, len(body) - 8) as connection:
        until(lambda: shared.metric("cache_bytes"))
        request = {"equation": "i->", "operands": [{"ref": "other"}]}
        reply = shared.http.post("/v1/einsum", json=request)
        assert problem(reply, 503)["limit"] == "max_cache_bytes"
        assert "retry-after" in reply.headers
        connection.sendall(body[-8:])
        assert read_reply(connection)[0] == 200
    assert client.einsum("i->", other) == length
    small = client.put("small", np.ones(4 * MIB // 8))
    assert client.einsum("i,j->", small, other) == length * small.shape[0]
    with pytest.raises(einfold.OutOfMemoryError):
        client.einsum("i,i", pinned, other)
    for handle in (pinned, other, small):
        client.delete(handle)


def test_searches_are_counted_and_end_when_their_clients_leave(shared):
    equation, shapes = rand_equation(40, 6, d_min=2, d_max=2, seed=0)
    tensors = {str(at): np.ones(shape, "u1") for at, shape in enumerate(shapes)}
    body = binary_request(tensors, equation=equation, optimize="dp")
    with shared.partial_request("POST", "/v1/einsum", body, len(body)):
        until(lambda: shared.metric("running") == 1, 10)
        with shared.partial_request("POST", "/v1/jobs", body, len(body) - 1):
            until(lambda: shared.metric("waiting") == 1, 10)
        until(lambda: shared.metric("waiting") == 0, 10)
    until(lambda: shared.metric("running") == 0, 10)


def test_data_that_comes_during_a_search_is_kept(shared):
    for nbytes in (MIB, 6 * MIB):
        array = np.arange(nbytes // 8)
        body = binary_request({"a": array}, equation="i->", optimize="greedy")
        with shared.partial_request("POST", "/v1/einsum", body, len(body)) as connection:
            assert safetensors.numpy.load(read_reply(connection)[1])["result"] == array.sum()


def test_two_json_bodies_of_unknown_length_do_not_wait_for_each_other(shared):
    text = json.dumps({"equation": "i->", "operands": [[1, 2]]}).encode()
    half, go_on = b" " * 100_000, threading.Event()

    def pieces():
        yield half
        go_on.wait(10)
        yield half + text

    with ThreadPoolExecutor() as threads:
        replies = [
            threads.submit(shared.http.post, "/v1/einsum", content=pieces(), headers=JSON)
            for _ in range(2)
        ]
        until(lambda: shared.metric("memory_bytes") >= 2 * len(half))
        go_on.set()
        assert [reply.result().json()["result"]["data"] for reply in replies] == [[3], [3]]


def test_owners_take_turns_at_memory():
    async def contend():
        memory, order = Budget("memory", 100), []

        async def use(owner):
            with Reservation(memory, 5, owner) as reservation:
                await reservation.resize(60)
                order.append(owner)
                await asyncio.sleep(0)

        await asyncio.gather(*map(use, "aaaaabbc"))
        return "".join(order)

    assert asyncio.run(contend()) == "aabcabaa"


def kernel_sum(x):
    return np.tanh(x[:, None] - x).sum()


@pytest.mark.parametrize("kind", ["one step", "slices", "numpy", "program"])
def test_a_request_stops_when_its_client_leaves(server, kind):
    path, body = "/v1/einsum", endless_request()
    if kind == "slices":
        request = {"equation": "ab,ac,ad,bc,bd,cd->", "operands": [{"tensor": "a"}] * 6}
        body = binary_request({"a": np.ones((55, 55))}, max_size=1, **request)
    elif kind == "numpy":
        request = {"equation": "ij,jk", "operands": [{"tensor": "a"}] * 2, "backend": "numpy"}
        body = binary_request({"a": np.ones((5000, 5000), "f4")}, **request)
    elif kind == "program":
        program = json.loads(einfold.Program.trace(kernel_sum, x := np.ones(10**5)).to_json())
        path, body = "/v1/programs", binary_request({"x": x}, program=program)
    assert_stops_when_left(server, server.partial_request("POST", path, body, len(body)))


def test_the_inspectors_timing_stops_when_its_client_leaves(start_server):
    server = start_server(backend="numpy")
    body = json.dumps({"equation": "ij,jk", "shapes": "6000x6000 6000x6000"}).encode()
    request = server.partial_request("POST", "/inspect/api/time", body, len(body), kind="json")
    assert_stops_when_left(server, request)


def assert_stops_when_left(server, request):
    process, before = (
        psutil.Process(server.process.pid),
        server.metric("requests_total", status="499"),
    )
    with request:
        until(lambda: server.metric("running") and server.metric("memory_bytes"))
        began = process.cpu_times().user
        until(lambda: process.cpu_times().user > began + 0.2)
    until(lambda: server.metric("requests_total", status="499") > before)
    assert server.metric("running") == server.metric("memory_bytes") == 0
    assert process.cpu_times().user < began + 3, "it must not have run to its end"


def test_replacements_are_charged_only_for_what_they_add(shared):
    client, body = shared.client, safetensors.numpy.save({"x": np.ones(15 * MIB, "u1")})
    handles = [client.put(name, np.zeros(15 * MIB, "u1")) for name in "ab"]
    with shared.partial_request("PUT", "/v1/tensors/a", body, 1000) as first:
        until(lambda: shared.metric("storage_bytes") > 45 * MIB)
        client.put("b", np.ones(15 * MIB, "u1"))
        with pytest.raises(einfold.LimitError, match="max_storage_bytes=32"):
            client.put("c", np.ones(3 * MIB, "u1"))
        with shared.partial_request("PUT", "/v1/tensors/a", body, 1000):
            until(lambda: shared.metric("storage_bytes") > 60 * MIB)
            with pytest.raises(einfold.OverloadError, match="being replaced"):
                client.put("b", np.ones(15 * MIB, "u1"))
        first.sendall(body[1000:])
        assert read_reply(first)[0] == 200
    assert all(client.get(handle).all() for handle in handles)
    for handle in handles:
        client.delete(handle)
