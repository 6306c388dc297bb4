import json
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import einfold
from einfold.server.settings import Settings
from tests.serving import PRODUCT, binary_request, is_gone, problem, read_reply, slow_product, until

DOCS = Path(__file__).parents[2] / "docs"


def test_each_request_is_logged_under_the_id_in_its_reply(server):
    made = server.http.get("/v1/tensors/absent", headers={"x-request-id": '"}'})
    given = server.http.post("/v1/einsum", json=PRODUCT, headers={"x-request-id": "trace-1"})
    assert re.fullmatch(r"\w{16}", made.headers["x-request-id"])
    assert given.headers["x-request-id"] == "trace-1"
    until(lambda: "trace-1" in server.log_path.read_text())
    lines = {line.get("request"): line for line in server.log()}
    assert lines[made.headers["x-request-id"]]["problem"] == "not-found"
    assert (lines["trace-1"]["path"], lines["trace-1"]["status"]) == ("/v1/einsum", 200)


def test_metrics_count_by_route_and_hold_no_names(server):
    labels = {"route": "/v1/tensors/{name}", "method": "GET", "status": "404"}
    before = server.metric("requests_total", **labels)
    server.http.get("/v1/tensors/private-name")
    server.http.get("/private-name")
    assert server.metric("requests_total", **labels) == before + 1
    assert server.metric("request_seconds_count", route=labels["route"]) > before
    assert "private-name" not in server.http.get("/metrics").text


def test_the_openapi_document_is_whole_and_its_examples_run(server, client):
    document = server.http.get("/openapi.json").json()
    referred = set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document)))
    assert referred <= set(document["components"]["schemas"])
    for path in ("einsum", "programs", "plan", "jobs", "tensors/{name}"):
        method = "put" if path.startswith("tensors") else "post"
        content = document["paths"][f"/v1/{path}"][method]["requestBody"]["content"]
        example = content["application/json"]["example"]
        assert server.http.request(method, f"/v1/{path}", json=example).is_success


def test_a_wrong_method_is_told_every_right_one(server):
    for path, allowed in [
        ("/v1/tensors/a/b", "DELETE, GET, PUT"),
        ("/v1/jobs/x", "DELETE, GET"),
        ("/v1/jobs", "GET, POST"),
        ("/healthz", "GET, HEAD"),
    ]:
        reply = server.http.patch(path)
        problem(reply, 405)
        assert reply.headers["allow"] == allowed


def test_the_probes_and_pages_answer_head(server):
    for path in ("/healthz", "/readyz", "/inspect", "/docs"):
        reply = server.http.head(path)
        assert (reply.status_code, reply.content) == (200, b"")


def test_the_manual_has_every_setting():
    manual = (DOCS / "operating.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []


def test_a_stop_lets_open_requests_finish_and_leaves_no_process(start_server):
    server = start_server()
    server.client.plan("i,i,i", (2,), (2,), (2,), optimize="greedy")
    (worker,) = server.workers()
    assert server.http.get("/readyz").is_success
    (server.data / "files").rmdir()
    problem(server.http.get("/readyz"), 503)

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    body = binary_request({"a": np.ones(1000)}, equation="i->", backend="numpy")
    with server.partial_request("POST", "/v1/einsum", body, 1000) as connection:
        until(lambda: server.metric("memory_bytes"))
        server.process.send_signal(signal.SIGTERM)  # The next test sends SIGINT.
        until(refuses_connections)
        connection.sendall(body[1000:])
        assert safetensors.numpy.load(read_reply(connection)[1])["result"] == 1000
    assert server.process.wait() == 0
    assert is_gone(worker)


def test_requests_that_outlast_a_stop_are_told_if_they_may_be_sent_again(start_server):
    server = start_server(shutdown_seconds=0)
    arguments, options = slow_product(6000)
    with ThreadPoolExecutor() as threads:
        long = threads.submit(server.connect(retries=0).einsum, *arguments, **options)
        until(lambda: server.metric("running"))
        with closing(sqlite3.connect(server.data / "einfold.sqlite")) as database:
            database.execute("BEGIN IMMEDIATE")  # Holds the server in mid-commit.
            storing = threads.submit(server.http.put, "/v1/tensors/x", json=[1])
            until(server.files)
            time.sleep(0.2)
            server.process.send_signal(signal.SIGINT)
            reply = storing.result()
        assert "may have had its effect" in problem(reply, 503)["detail"]
        assert "retry-after" not in reply.headers
        with pytest.raises(einfold.OverloadError, match="shutdown_seconds"):
            long.result()
    assert server.process.wait(10) == 0


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_manuals_curl_request_prints_what_it_says(server):
    manual = (DOCS / "service.md").read_text().replace("http://localhost:8000", server.url)
    command, reply = re.search(r"```sh\n(curl .*?)\n# (.*?)\n```", manual, re.DOTALL).groups()
    assert subprocess.run(command, shell=True, capture_output=True, text=True).stdout == reply
