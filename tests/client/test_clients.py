import asyncio
import gzip
import inspect
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy

import einfold
from einfold.client import exchange
from einfold.client.clients import AsyncJob, Job
from tests.oracle import assert_same

LARGE = np.arange(2**19, dtype=float).reshape(512, -1)
OVERLOAD = {"type": "urn:einfold:problem:overload", "detail": "busy", "limit": "max_requests"}


def public(kind):
    return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}


@pytest.mark.parametrize("kinds", [(einfold.Client, einfold.AsyncClient), (Job, AsyncJob)])
def test_the_two_clients_have_the_same_methods(kinds):
    blocking, awaitable = map(public, kinds)
    assert blocking.keys() == awaitable.keys()
    for name, method in awaitable.items():
        assert inspect.iscoroutinefunction(method)
        assert method.__doc__
        assert list(inspect.signature(method).parameters) == list(
            inspect.signature(blocking[name]).parameters
        )


def test_the_async_client_does_everything_and_many_things_at_once(server, client):
    async def use():
        async with einfold.AsyncClient(server.url) as remote:
            handle = await remote.put("a", LARGE.T)
            calls = [remote.einsum("ij,->", handle, float(scale)) for scale in range(8)]
            assert await asyncio.gather(*calls) == [LARGE.sum() * scale for scale in range(8)]
            assert_same(await remote.get(await remote.einsum_into("b", "ij->ji", handle)), LARGE)
            assert (await remote.plan("ij,kj", handle, handle)).multiply_adds == 2**29
            job = await remote.job((await remote.submit("ij->", handle)).id)
            assert await job.result() == LARGE.sum()
            assert (await job.cancel()).state == (await job.progress()).state == "cancelled"
            await remote.delete("b")
            assert await remote.tensors() == [handle]
            with pytest.raises(einfold.ShapeError):
                await remote.einsum("i", handle)

    asyncio.run(use())


FORKING = """
import multiprocessing, sys, einfold
client = einfold.Client(sys.argv[1], timeout=10, retries=0)
def echo(number):
    return int(client.einsum("i->", [number]))
echo(0)
with multiprocessing.get_context("fork").Pool(4) as pool:
    print(pool.map(echo, range(40), 1) + [echo(40)])
"""


def test_forked_processes_each_get_their_own_answers(server):
    run = subprocess.run([sys.executable, "-c", FORKING, server.url], capture_output=True)
    assert run.stdout.decode().strip() == str(list(range(41))), run.stderr


def test_an_async_client_serves_one_event_loop_after_another(server):
    remote = einfold.AsyncClient(server.url, retries=0)
    assert [asyncio.run(remote.einsum("i->", [n, 1])) for n in range(3)] == [1, 2, 3]
    asyncio.run(remote.close())
    with pytest.raises(einfold.RequestError, match="closed"):
        asyncio.run(remote.tensors())


def test_a_handle_that_is_used_as_an_array_says_what_it_is(client):
    handle = client.put("a", np.eye(2))
    for misuse in (
        lambda: client.put("b", handle),
        lambda: client.einsum("kij", [handle, handle]),
        lambda: einfold.einsum("ij", handle),
        lambda: einfold.Program.trace(lambda x: x @ handle, np.eye(2)),
        lambda: handle + 1,
        lambda: np.sum(handle),
    ):
        with pytest.raises(einfold.ArgumentError, match="'a' is a handle"):
            misuse()


def test_a_closed_client_says_so(server):
    with einfold.Client(server.url) as client:
        client.tensors()
    with pytest.raises(einfold.RequestError, match="closed"):
        client.tensors()


def test_bars_show_for_transfers_and_jobs_when_asked_and_not_in_a_pipe(client, capsys):
    client.get(client.put("a", LARGE))
    assert capsys.readouterr() == ("", "")
    client.submit("ij->ji", LARGE, progress=True).result(progress=True)
    out, bars = capsys.readouterr()
    assert [line.split()[0] for line in bars.splitlines()] == ["upload", "job", "download"]
    assert (out, bars.count("100%")) == ("", 3)


@contextmanager
def scripted(*script, **options):
    """A client of a server that answers as the script says, and the requests that it got."""
    requests, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.rfile.read(int(self.headers.get("content-length", 0))))
            step = script[len(requests) - 1]
            if step == "hang":
                over.wait()
            elif step != "drop":
                status, headers, body = step
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with einfold.Client(f"http://127.0.0.1:{server.server_port}", **options) as client:
                yield client, requests
        finally:
            over.set()
            server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    asked, pause = [], exchange.Pause
    monkeypatch.setattr(exchange, "Pause", lambda seconds: asked.append(seconds) or pause(0))
    return asked


BUSY = (
    503,
    {"content-type": "application/problem+json", "retry-after": "7"},
    json.dumps(OVERLOAD).encode(),
)
RESULT = (
    200,
    {"content-encoding": "gzip"},
    gzip.compress(safetensors.numpy.save({"result": LARGE}), 1),
)


def test_a_repeatable_call_is_sent_again_whole_after_a_break_or_a_refusal(pauses):
    with scripted("drop", (502, {}, b"gateway"), BUSY, RESULT) as (client, requests):
        assert_same(client.einsum("ij", LARGE), LARGE)
    assert len(set(requests)) == 1
    assert pauses[0] < pauses[1] < 7 <= pauses[2]


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.run(abs, [1], into="a"),
        lambda client: client.einsum_into("a", "i", [1]),
        lambda client: client.delete("a"),
    ],
)
def test_a_call_that_may_have_had_its_effect_is_not_sent_again(pauses, call):
    with scripted(BUSY, "drop") as (client, requests), pytest.raises(ConnectionError):
        call(client)
    assert len(requests) == 2
    with (
        scripted((502, {}, b"gateway")) as (client, _),
        pytest.raises(einfold.ServiceError, match="502"),
    ):
        call(client)


def test_retries_run_out_and_a_timeout_is_not_retried(pauses):
    with scripted(BUSY, BUSY, retries=1) as (client, _), pytest.raises(einfold.OverloadError):
        client.tensors()
    with scripted("hang", timeout=0.1) as (client, requests), pytest.raises(TimeoutError):
        client.einsum("i", [1])
    assert len(requests) == 1


def test_a_wrong_address_is_a_clear_error():
    with pytest.raises(einfold.OptionError, match="http://"):
        einfold.Client("localhost:8000")
    page = (200, {}, b"<html>")
    with scripted(page) as (client, _), pytest.raises(einfold.RequestError, match="einfold server"):
        client.tensors()


def test_importing_einfold_loads_nothing_of_the_service():
    code = "import sys, einfold; print(*sys.modules); einfold.Client; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    before, after = (set(line.split()) for line in run.stdout.splitlines())
    assert not before & {"httpx", "fastapi", "pydantic", "rich", "typer"}
    assert after & {"httpx", "fastapi", "pydantic"} == {"httpx"}


@pytest.mark.parametrize("url", ["http://[", "http://a b"])
def test_a_malformed_host_is_refused_before_any_connection(url):
    with pytest.raises(einfold.OptionError, match="url must be"):
        einfold.Client(url)


@pytest.fixture
def proxied(monkeypatch):
    """The requests that reach the proxy which the environment names."""
    with scripted((200, {}, b'{"tensors": []}')) as (proxy, requests):
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy._target.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield requests


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST", "127.0.0.1", "127.1"])
def test_a_token_for_this_machine_goes_through_no_proxy(server, proxied, host):
    url = f"http://{host}:{server.port}"

    async def use():
        async with einfold.AsyncClient(url, "secret") as remote:
            return await remote.tensors()

    before = server.metric("requests_total", method="GET")
    with einfold.Client(url, "secret") as client:
        for call in (client.tensors, lambda: asyncio.run(use())):
            with suppress(einfold.AccessError):  # The server does not know 127.1 as its name.
                call()
    assert proxied == []
    assert server.metric("requests_total", method="GET") == before + 3  # With that of `before`.


def test_another_machine_is_reached_through_the_proxy(proxied):
    with einfold.Client("http://einfold.invalid") as client:
        assert client.tensors() == []
    assert len(proxied) == 1


@pytest.mark.parametrize("user", ["ada:hunter2", "hunter2", ":hunter2"])
def test_a_password_in_the_url_cannot_replace_the_token(user):
    with pytest.raises(einfold.OptionError, match="token's place") as caught:
        einfold.Client(f"http://{user}@localhost:8000", "secret")
    assert "hunter2" not in str(caught.value)


def test_huge_numbers_are_taken_or_refused_with_their_cause(server):
    with einfold.Client(server.url, timeout=10**400) as client:
        assert client.submit("i->", [1, 2], backend="numpy").result(timeout=10**400) == 3
        with pytest.raises(einfold.RequestError, match="digits"):
            client.plan("i", (10**5000,))
