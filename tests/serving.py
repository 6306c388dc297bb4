"""Real servers for the tests: `einfold serve` in a process of its own, on a free port."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save

import einfold
from einfold.server.settings import Settings

BINARY = {"content-type": "application/octet-stream"}
JSON = {"content-type": "application/json"}
PRODUCT = {"equation": "ij,jk->ik", "operands": [[[1, 2], [3, 4]], [[5], [6]]]}
SERVE = [sys.executable, "-m", "einfold.cli", "serve"]


def environment(**settings):
    """Only the given settings, whatever the person who runs the tests has set."""
    names = {f"EINFOLD_{name.upper()}" for name in Settings.model_fields}
    inherited = {name: value for name, value in os.environ.items() if name not in names}
    given = {f"EINFOLD_{name.upper()}": str(value) for name, value in settings.items()}
    return inherited | given | {"PYTHONWARNINGS": "error"}


def until(condition, seconds=60):
    """The first true value. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, directory, **settings):
        self.data = directory / "data"
        self.log_path = directory / "log"
        self.port = 0
        self._settings = settings
        self._clients = ExitStack()
        self.start()
        self.http = self._clients.enter_context(
            httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        )
        self.client = self.connect()

    def start(self, **changes):
        """After a stop, it comes back on the same port with the same data."""
        command = [*SERVE, "--port", str(self.port), "--data-dir", self.data]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, stderr=log, env=environment(**self._settings | changes)
            )

        def announcement():
            assert self.process.poll() is None, self.log_path.read_text()
            return [line for line in self.log() if line["message"] == "listening"]

        self.url = until(announcement)[0]["url"]
        self.port = httpx.URL(self.url).port

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._clients.close()
        self.kill()
        lines = self.log_path.read_text().splitlines()
        assert [line for line in lines if "Traceback" in line or "Warning" in line] == []

    def connect(self, token=None, **options):
        return self._clients.enter_context(einfold.Client(self.url, token, **options))

    def log(self):
        lines = self.log_path.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line[0] + line[-2:] == "{}\n"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"einfold_{name}" and labels.items() <= sample.labels.items()
        )

    def files(self):
        return sorted((self.data / "files").iterdir())

    def workers(self):
        return psutil.Process(self.process.pid).children()

    @contextmanager
    def partial_request(self, method, path, body, sent, token=None, kind="octet-stream"):
        """A connection on which only the first `sent` bytes of a body have gone."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=60) as connection:
            head = (
                f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
                f"authorization: Bearer {token}\r\n"
                f"content-type: application/{kind}\r\nconnection: close\r\n\r\n"
            )
            connection.sendall(head.encode() + body[:sent])
            yield connection


def read_reply(connection):
    """The status and body of the reply to `Server.partial_request`."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def binary_request(tensors, **request):
    """Written by the safetensors library, which knows nothing of einfold."""
    request.setdefault("operands", [{"tensor": key} for key in tensors])
    return save(tensors, {"einfold": json.dumps({"version": 1, **request})})


def handwritten(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def problem(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == status
    assert document["type"].startswith("urn:einfold:problem:")
    return document


def slow_product(length):
    """Arguments and options for work that is slow on any machine: NumPy multiplies integer
    matrices on one core, without BLAS. A length of 1,000 takes about half a second."""
    matrix = np.random.default_rng(0).integers(0, 3, (length, length), np.int8)
    return ("ij,jk->ik", matrix, matrix), {"backend": "numpy"}


def endless_request():
    """A small body for a minute's work, which the CPU's kernels do in one call."""
    tensors = {"image": np.ones((1000, 1000), "f4"), "filter": np.ones((500, 500), "f4")}
    return binary_request(tensors, equation="[i+x][j+y],xy->ij", semiring="log")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """With the default settings, shared by the tests that leave it as they found it."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def client(server):
    yield server.client
    for handle in server.client.tensors():
        server.client.delete(handle)


@pytest.fixture
def start_server(tmp_path):
    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(Server(tmp_path, **settings))
