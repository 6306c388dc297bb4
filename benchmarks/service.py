"""The service against a bare FastAPI application: `python -m benchmarks.service`.

Both run under uvicorn on loopback, and are called through httpx in turns, so that each ratio
comes from one stretch of time.
"""

import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import psutil
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

import einfold
from einfold.server.run import keep_heap_warm

MIB = 2**20
LARGE = 256 * MIB
SMALL_ROUNDS, SMALL_CALLS = 40, 20
LARGE_ROUNDS, LARGE_CALLS = 3, 3
CLIENTS, LOAD_SECONDS = 32, 4

keep_heap_warm()  # As einfold's server does, so that the baseline is as fast as it can be.
bare = FastAPI()


@bare.post("/bytes")
async def echo(request: Request):
    return Response(await request.body(), media_type="application/octet-stream")


@bare.post("/json")
async def first_operand(request: Request):
    return JSONResponse({"result": (await request.json())["operands"][0]})


@bare.post("/upload")
async def upload(request: Request):
    buffer = np.empty(LARGE, np.uint8).data
    filled = 0
    async for chunk in request.stream():
        buffer[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return {"bytes": filled}


@bare.post("/store")
async def store(request: Request):
    with tempfile.TemporaryFile() as file:
        async for chunk in request.stream():
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return {}


@bare.get("/download")
async def download():
    async def chunks():
        for chunk in in_chunks(large_buffer()):
            yield chunk

    return StreamingResponse(chunks(), headers={"content-length": str(LARGE)})


@bare.get("/healthz")
async def healthz():
    return {}


@cache
def large_buffer():
    return np.ones(LARGE, np.uint8).data


def in_chunks(buffer):
    return (buffer[start : start + MIB] for start in range(0, len(buffer), MIB))


@contextmanager
def running(*arguments):
    """A server's URL, once it answers. Its log is written, as it would be in use."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", *arguments, "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not answers(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(log.read().decode())
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def answers(url):
    with suppress(httpx.ConnectError):
        return httpx.get(f"{url}/healthz").is_success


def race(contenders, rounds, calls):
    """Each contender's median time. The first call of each of its turns is a warm-up."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            for _ in range(calls):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def latency(http, client, url):
    a, b = np.random.default_rng(0).random((2, 8, 8))
    assert np.allclose(client.einsum("ij,jk->ik", a, b), a @ b)
    handles = client.put("a", a), client.put("b", b)
    document = {"equation": "ij,jk->ik", "operands": [a.tolist(), b.tolist()]}
    payload = a.tobytes() + b.tobytes()
    with httpx.Client(base_url=url) as plain:
        groups = {
            "An 8x8 matrix product, in binary": {
                "bare route that echoes the bytes": lambda: http.post("/bytes", content=payload),
                "Client.einsum": lambda: client.einsum("ij,jk->ik", a, b),
                "Client.einsum on handles": lambda: client.einsum("ij,jk->ik", *handles),
            },
            "An 8x8 matrix product, in JSON": {
                "bare route that returns one operand": lambda: http.post("/json", json=document),
                "POST /v1/einsum": lambda: plain.post("/v1/einsum", json=document),
            },
        }
        for title, contenders in groups.items():
            report(title, race(contenders, SMALL_ROUNDS, SMALL_CALLS), as_latency)


def report(title, times, spell):
    print(title)
    for name, seconds in times.items():
        print(f"  {name:44}{spell(seconds, next(iter(times.values())))}")


def as_latency(seconds, floor):
    return f"{seconds * 1e3:7.2f} ms   {seconds / floor:5.2f} x bare"


def as_rate(seconds, floor):
    return f"{LARGE / seconds / 1e9:7.2f} GB/s {floor / seconds:5.0%} of bare"


def throughput(http, client):
    array = np.random.default_rng(0).random((LARGE // 8 // 4096, 4096))
    raw = array.reshape(-1).view(np.uint8).data
    handle = client.put("large", array)
    assert np.allclose(client.einsum("ij->", array), array.sum())

    def bare_upload(path):
        http.post(path, content=in_chunks(raw), headers={"content-length": str(LARGE)})

    def bare_download():
        buffer, filled = np.empty(LARGE, np.uint8).data, 0
        with http.stream("GET", "/download") as response:
            for chunk in response.iter_bytes():
                buffer[filled : filled + len(chunk)] = chunk
                filled += len(chunk)

    groups = {
        "256 MiB up": {
            "bare stream into a buffer": lambda: bare_upload("/upload"),
            "Client.einsum, summing it too": lambda: client.einsum("ij->", array),
        },
        "256 MiB up and onto the disk": {
            "bare stream into a file, synced": lambda: bare_upload("/store"),
            "Client.put": lambda: client.put("other", array),
        },
        "256 MiB down": {
            "bare stream into a buffer": bare_download,
            "Client.einsum": lambda: client.einsum("ij->ij", handle),
            "Client.get": lambda: client.get(handle),
        },
    }
    for title, contenders in groups.items():
        report(title, race(contenders, LARGE_ROUNDS, LARGE_CALLS), as_rate)


def peak_memory(client):
    """How far each transfer raises the server's high-water mark, which only Linux can reset."""
    server = Path(
        "/proc", str(max(psutil.Process().children(), key=psutil.Process.create_time).pid)
    )
    array = np.ones((LARGE // 8 // 4096, 4096))

    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", (server / "status").read_text())[1]) / 1024

    print("The server's extra memory for 256 MiB")
    for name, call in {
        "Client.put": lambda: client.put("other", array),
        "Client.get": lambda: client.get("other"),
        "Client.submit": lambda: client.submit("ij->", array).cancel(),
        "Client.einsum, there and back": lambda: client.einsum("ij->ij", array),
    }.items():
        time.sleep(0.2)  # The last request lets go of its memory just after it replies.
        (server / "clear_refs").write_text("5")
        before = resident("VmRSS")
        call()
        print(f"  {name:44}{resident('VmHWM') - before:7.0f} MiB")


def promptness(client, url):
    """How long /healthz takes while other clients keep every core busy."""
    matrix = client.put("matrix", np.random.default_rng(0).random((1000, 1000)))
    stop, counts = time.monotonic() + LOAD_SECONDS, []

    def load():
        while time.monotonic() < stop:
            counts.append(client.einsum("ij,jk,ki->", matrix, matrix, matrix, optimize=False))

    threads = [threading.Thread(target=load) for _ in range(CLIENTS)]
    for thread in threads:
        thread.start()
    times = []
    with httpx.Client(base_url=url) as probe:
        while time.monotonic() < stop:
            times.append(probe.get("/healthz").elapsed.total_seconds() * 1e3)
            time.sleep(0.01)
    for thread in threads:
        thread.join()
    print(f"/healthz beside {CLIENTS} clients, which ran {len(counts)} 1000x1000 products")
    print(f"  median {statistics.median(times):.1f} ms, longest {max(times):.1f} ms")


def main():
    os.chdir(Path(__file__).parent.parent)
    with ExitStack() as stack:
        enter = stack.enter_context
        directory = enter(tempfile.TemporaryDirectory())
        bare_url = enter(running("uvicorn", "benchmarks.service:bare", "--no-access-log"))
        url = enter(running("einfold.cli", "serve", "--data-dir", directory))
        http = enter(httpx.Client(base_url=bare_url, timeout=60))
        client = enter(einfold.Client(url, progress=False))
        latency(http, client, url)
        throughput(http, client)
        promptness(client, url)
        if sys.platform == "linux":
            peak_memory(client)


if __name__ == "__main__":
    main()
