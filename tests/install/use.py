"""What a new user does. It runs in a clean environment, so it imports nothing of the tests'."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np

import einfold

COMMAND = Path(sys.executable).with_name("einfold")
A, B = np.arange(2400.0).reshape(40, 60), np.arange(3000.0).reshape(60, 50)


def use_the_library():
    package = Path(einfold.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert (package / "py.typed").exists()
    for _ in range(2):
        assert np.array_equal(einfold.einsum("ij,jk->ik", A, B), A @ B)
    ones = np.ones((40, 40))
    assert (einfold.einsum("ij,jk", ones, ones, dtype="bfloat16", casting="unsafe") == 40).all()
    assert einfold.einsum("ij,jk", ones, ones, semiring="max-plus").max() == 2
    assert np.array_equal(
        einfold.einsum("[x+k],k->x", A[0], A[0, :3]), np.correlate(A[0], A[0, :3])
    )
    ring = [x for n in range(20) for x in (np.eye(3), [n, (n + 1) % 20])]
    for optimize in ("greedy", "anneal"):
        assert einfold.einsum(*ring, optimize=optimize, time_limit=0.1) == 3
    gradient = einfold.grad(lambda a: einfold.einsum("ij,jk->", a, B))(A)
    assert np.array_equal(gradient[0], B.sum(1))


def use_a_cluster():
    from distributed import Client

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, **loopback) as cluster:
        got = einfold.einsum("ij,jk,lk->il", A, B, B, max_size=500, executor=cluster)
    assert np.array_equal(got, A @ B @ B.T)


def command(*words):
    return subprocess.run([COMMAND, *words], capture_output=True, text=True)


def use_the_command_line(*flags):
    np.save("a.npy", A)
    np.savez("b.npz", B)
    assert json.loads(command("plan", "ij,jk", "9x8", "8,7", "--json", *flags).stdout)["path"]
    done = command("run", "ij,jk->ik", "a.npy", "b.npz", "-o", "c.npy", "--progress", *flags)
    assert done.returncode == 0, done.stderr
    assert np.array_equal(np.load("c.npy"), A @ B)
    assert "--memory-limit" in command("run", "--help").stdout
    assert command("plan", "--nonsense").stderr.count("\n") == 1


def use_the_server(url):
    page = httpx.get(f"{url}/inspect").raise_for_status().text
    for link in re.findall(r'"(inspect/[\w.]+)"', page):
        httpx.get(f"{url}/{link}").raise_for_status()
    assert "inspector.js" in page
    for path in ("metrics", "openapi.json", "readyz"):
        httpx.get(f"{url}/{path}").raise_for_status()
    request = {"equation": "i,i", "operands": [[1, 2], [3, 4]]}
    assert httpx.post(f"{url}/v1/einsum", json=request).json()["result"]["data"] == [11]
    with einfold.Client(url) as client:
        assert np.array_equal(client.submit("ij,jk", client.put("a", A), B).result(), A @ B)
        assert np.array_equal(client.run(lambda a, b: a @ b + 1, A, B), A @ B + 1)
    use_the_command_line("--server", url)


def main():
    use_the_library()
    if find_spec("distributed"):
        use_a_cluster()
    use_the_command_line()
    with subprocess.Popen([COMMAND, "serve", "--port", "0"], stderr=subprocess.PIPE) as server:
        try:
            first = server.stderr.readline()
            assert b'"listening"' in first, (first + server.stderr.read()).decode()
            use_the_server(json.loads(first)["url"])
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
