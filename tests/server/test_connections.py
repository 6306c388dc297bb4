"""Clients that stall, or send what no request needs, beside an owner who has work to do."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

import einfold
from tests.serving import JSON, PRODUCT, Server, binary_request, problem, read_reply, until

MIB = 2**20
HEALTH = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n"
UPLOAD = b"PUT /v1/tensors/x HTTP/1.1\r\nhost: localhost\r\n"
ADA = b"authorization: Bearer a\r\n"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    settings = {"max_memory_bytes": "16MiB", "max_requests": 8, "max_wait_seconds": 3}
    directory = tmp_path_factory.mktemp("team")
    with Server(directory, tokens="ada:a,bo:b", backend="numpy", **settings) as server:
        server.http.headers["authorization"] = "Bearer b"
        yield server


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection


def is_kept(server, connection):
    """Whether the server's process still has its end, which takes nothing from the connection."""
    ends = psutil.Process(server.process.pid).net_connections()
    return connection.getsockname() in [end.raddr for end in ends]


def test_headers_are_read_up_to_64_kib_and_no_further(team):
    assert team.http.get("/healthz", headers={"cookie": "x" * 65_000}).is_success
    with connect(team, (HEALTH + b"cookie: ").ljust(2**16, b"x")) as connection:
        status, body = read_reply(connection)
    assert (status, json.loads(body)["type"]) == (431, "urn:einfold:problem:request")


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (b"GET /", b"x"),
        (HEALTH + b"cookie: ", b"x"),
        (HEALTH, b"a: b\r\n"),
        (UPLOAD + b"transfer-encoding: chunked\r\n\r\n0\r\ntrailer: ", b"x"),
        (b"", HEALTH + b"\r\n"),
    ],
    ids=["path", "header", "headers", "trailer", "pipelined"],
)
def test_a_request_without_end_is_cut_off(team, start, filler):
    with connect(team, start) as connection, pytest.raises(ConnectionError):
        for _ in range(64):
            connection.sendall(filler * (MIB // len(filler)))


def test_a_few_pipelined_requests_are_all_answered(team):
    with connect(
        team, (HEALTH + b"\r\n") * 9 + HEALTH + b"connection: close\r\n\r\n"
    ) as connection:
        assert b"".join(iter(lambda: connection.recv(MIB), b"")).count(b"200 OK") == 10


def test_connections_that_stall_are_dropped_and_slow_work_is_not(start_server):
    server = start_server(max_stall_seconds=0.3, backend="numpy")
    server.client.put("large", np.ones(4 * MIB))
    stalled = [
        b"",
        HEALTH,
        UPLOAD + b"content-length: 1000\r\n\r\n",  # It is refused, and then its body trickles.
        b"GET /v1/tensors/large HTTP/1.1\r\nhost: localhost\r\n\r\n",
        b"GET /v1/tensors/large HTTP/1.1\r\nhost: localhost\r\n\r\n" * 3,
    ]
    with ExitStack() as opened:
        connections = [opened.enter_context(connect(server, data)) for data in stalled]
        search = {"optimize": "anneal", "time_limit": 0.6}
        assert server.connect(retries=0).plan("i,i,i", *[(2,)] * 3, **search).path

        def are_all_dropped():
            for connection in connections[1:3]:
                with suppress(ConnectionError):
                    connection.send(b"x")
            return not any(is_kept(server, connection) for connection in connections)

        until(are_all_dropped, 10)
    until(lambda: server.metric("open_requests") == 1)


def test_an_abandoned_reply_leaves_neither_its_array_nor_its_file_behind(start_server):
    server = start_server(backend="numpy")
    process = psutil.Process(server.process.pid)
    server.client.put("large", np.ones(2 * MIB))
    body = binary_request({"a": np.ones(2500)}, equation="i,j->ij", operands=[{"tensor": "a"}] * 2)
    before = process.memory_info().rss
    for _ in range(4):
        with (
            server.partial_request("POST", "/v1/einsum", body, len(body)) as result,
            server.partial_request("GET", "/v1/tensors/large", b"", 0) as download,
        ):
            assert result.recv(12) == download.recv(12) == b"HTTP/1.1 200"
    until(lambda: server.metric("open_requests") == 1)
    assert [file for file in process.open_files() if file.path.endswith(".safetensors")] == []
    assert process.memory_info().rss - before < 90 * MIB  # Each result takes 48 MiB.


def test_json_that_is_only_announced_reserves_nothing(team):
    head = UPLOAD + ADA + b"content-type: application/json\r\ncontent-length: 40000000\r\n\r\n["
    prefix = (8 * MIB).to_bytes(8, "little") + b"{"
    with (
        connect(team, head),
        team.partial_request("POST", "/v1/einsum", prefix.ljust(9 * MIB), len(prefix), "a"),
    ):
        until(lambda: team.metric("open_requests") == 3)
        until(lambda: team.metric("memory_bytes") == 2)
        assert team.connect("a", retries=0).einsum("i->", np.ones(MIB)) == MIB
    until(lambda: team.metric("memory_bytes") == 0)


def test_json_bodies_past_their_allowance_are_all_read_in_the_end(team):
    body = json.dumps(PRODUCT).ljust(2 * MIB)
    with ThreadPoolExecutor(4) as threads:
        replies = list(
            threads.map(
                lambda _: team.http.post("/v1/einsum", content=body, headers=JSON), range(4)
            )
        )
    assert [reply.json()["result"]["data"] for reply in replies] == [[17, 39]] * 4


def test_one_owner_cannot_take_every_request(team):
    with ExitStack() as opened:
        for _ in range(8):
            opened.enter_context(team.partial_request("PUT", "/v1/tensors/x", b"0" * 99, 0, "a"))
        until(lambda: team.metric("refusals_total", limit="max_requests") == 2)
        with pytest.raises(einfold.OverloadError, match="kept for other owners"):
            team.connect("a", retries=0).tensors()
        assert team.http.post("/v1/einsum", json=PRODUCT).is_success
    until(lambda: team.metric("open_requests") == 1)


def test_a_stalled_upload_gives_its_memory_to_another_owner(team):
    array = np.ones(12 * MIB // 8)
    body = binary_request({"a": array}, equation="i->")
    with team.partial_request("POST", "/v1/einsum", body, 1000, "a") as connection:
        until(lambda: team.metric("memory_bytes") >= array.nbytes)
        assert team.connect("b", retries=0).einsum("i->", array) == array.size
        assert read_reply(connection)[0] == 408


def test_a_huge_limit_is_no_limit(team):
    request = {"equation": "ij,jk,kl->il", "shapes": [[4, 4]] * 3, "time_limit": 0.01}
    for name in ("memory_limit", "max_size"):
        assert team.http.post("/v1/plan", json=request | {name: 10**400}).json()["path"]
        assert (
            name
            in problem(team.http.post("/v1/plan", json=request | {name: -(10**400)}), 422)["detail"]
        )


def test_long_equations_that_never_repeat_are_not_kept(team):
    def resident_after(numbers):
        for number in numbers:
            label = f"[{'j' * 450_000}{number}]"
            request = PRODUCT | {"equation": f"i{label},{label}k->ik"}
            assert team.http.post("/v1/einsum", json=request).is_success
        return psutil.Process(team.process.pid).memory_info().rss

    before = resident_after(range(20))  # These fill the caches.
    assert resident_after(range(20, 50)) - before < 13 * MIB  # Their text alone is 26 MiB.
