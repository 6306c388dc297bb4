"""A server that a team shares: `python -m benchmarks.team [turns] [leaving] [checkpoints]`."""

import os
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil

import einfold
from benchmarks.service import running

HEAVY_CLIENTS, PRODUCTS = 16, 15
CLIQUE = "ab,ac,ad,bc,bd,cd->"
KILL_AFTER_SECONDS = 15
RNG = np.random.default_rng(0)


@contextmanager
def serving(directory):
    """The server's URL and its process."""
    os.environ["EINFOLD_TOKENS"] = "ada:a,bo:b"
    with running("einfold.cli", "serve", "--data-dir", directory) as url:
        yield url, max(psutil.Process().children(), key=psutil.Process.create_time)


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def turns(directory):
    """One owner's small product, alone and beside another owner's heavy clients."""
    small, is_over = RNG.random((600, 600)), threading.Event()
    with serving(directory) as (url, server):
        ada, bo = einfold.Client(url, "a", retries=0), einfold.Client(url, "b")
        large = ada.put("large", RNG.random((2000, 2000)))

        def products():
            return [seconds_of(lambda: bo.einsum("ij,jk", small, small)) for _ in range(PRODUCTS)]

        def load():
            while not is_over.is_set():
                with suppress(einfold.ServiceError):
                    ada.einsum("ij,jk,ki->", large, large, large, optimize=False)

        products()
        alone = statistics.median(products())
        for _ in range(HEAVY_CLIENTS):
            threading.Thread(target=load).start()
        time.sleep(1)
        beside = products()
        is_over.set()
        server.kill()
    print(f"A 600x600 product: {alone * 1e3:.0f} ms alone")
    print(
        f"  beside another owner's {HEAVY_CLIENTS} clients: median "
        f"{statistics.median(beside) * 1e3:.0f} ms, longest {max(beside) * 1e3:.0f} ms"
    )


def leaving(directory):
    """How long the server goes on with a request after its client has given up."""
    matrices = RNG.random((6, 700, 700))
    calls = {
        "one step": lambda client: client.einsum("ij,jk", *[client.tensor("large")] * 2),
        "slices": lambda client: client.einsum(CLIQUE, *matrices, max_size=700**2),
    }
    with serving(directory) as (url, server):
        einfold.Client(url, "a").put("large", np.ones((8000, 8000), np.float32))
        print("Work that goes on after a client has left")
        for name, call in calls.items():
            with einfold.Client(url, "a", timeout=2) as client, suppress(TimeoutError):
                call(client)
                raise SystemExit("the request ended too soon")
            left = time.perf_counter()
            while server.cpu_percent(0.05) > 20:
                pass
            print(f"  {name:12}{time.perf_counter() - left - 0.05:5.2f} s")


def checkpoints(directory):
    """What a sliced job loses when its server is killed."""
    matrices = RNG.random((6, 1100, 1100))
    with serving(directory) as (url, server):
        job = einfold.Client(url, "a").submit(CLIQUE, *matrices, max_size=1100**2)
        time.sleep(KILL_AFTER_SECONDS)
        before = job.progress()
        server.kill()
    with serving(directory) as (url, _):
        job = einfold.Client(url, "a").job(job.id)
        after = job.progress()
        job.cancel()
    lost = before.elapsed_seconds * (1 - after.fraction / before.fraction)
    print(f"A job that was killed at slice {before.slices_done:,} of {before.slice_count:,}")
    print(f"  went on from slice {after.slices_done:,}, and lost {lost:.1f} s of work")


if __name__ == "__main__":
    for part in (turns, leaving, checkpoints):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(folder)
