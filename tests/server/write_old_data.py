"""Write `data-version-N.tar.xz`: the data directory of a real, earlier server that was killed.

    python tests/server/write_old_data.py CHECKOUT

Version 1 is from commit 49fc3b1, which is einfold 0.1.0, and version 2 from commit 05d408e.
Each has tensors of two owners, a job of every kind in every state, and an upload that was cut off.
"""

import json
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

MATRIX = np.arange(6.0).reshape(2, 3)


def archive_of(version):
    return Path(__file__).with_name(f"data-version-{version}.tar.xz").absolute()


def store(einfold, version, ada, bo, server):
    """Returns the ids of the jobs by name."""
    matrix = ada.put("matrix", MATRIX)
    ada.put("phases", np.array([1j, 2 - 1j]))
    ada.einsum_into("gram", "ij,kj->ik", matrix, matrix)
    ada.delete(ada.put("deleted", 1))
    bo.put("matrix", np.array([True, False]))
    jobs = {
        "done": ada.submit("ij->i", matrix),
        "done program": ada.submit(lambda x: {"sum": x.sum(), "twice": 2 * x}, matrix),
        "failed": ada.submit(einfold.take, MATRIX[0], np.array([9])),
        "cancelled": ada.submit("ij->", matrix),
    }
    for job in jobs.values():
        with suppress(einfold.IndexingError):
            job.result()
    jobs["cancelled"].cancel()
    (worker,) = psutil.Process(server.pid).children()
    worker.suspend()  # The next job starts and never ends, and the others wait for it.
    window = {"sizes": {"x": 3}, "boundary": {"x": "clamp"}, "optimize": False}
    cube = np.ones((8, 8))
    jobs |= {
        "running": ada.submit("ij,ik->jk", matrix, MATRIX),
        "replaced operand": ada.submit("i,i", ada.put("later", [3, 4]), [5, 6]),
        "interleaved": ada.submit(matrix, [..., "j"], MATRIX, [7, "j"], [7, ...], dtype="c16"),
        "window": ada.submit("[x+k-1],k->x", MATRIX[1], np.ones(3), **window),
        "semiring": ada.submit("ij,kj->ik", matrix, matrix, semiring="max-plus", order="F"),
        "sliced": ada.submit("ij,jk,ki->", cube, cube, cube, max_size=8),
        "queued program": ada.submit(einfold.grad(lambda x: ((x @ MATRIX.T) ** 2).sum()), matrix),
    }
    if version > 1:
        jobs |= {
            "factors": ada.submit("i,i", [1j, 2], [3, 4], alpha=0.5j, conjugate=[0]),
            "split": ada.submit("(ij)->ji", np.arange(6), sizes={"i": 2}),
            "sliced program": ada.submit(lambda x: (x @ x @ x).sum(), cube, max_size=8),
        }
    ada.put("later", 0)
    while jobs["running"].progress().state != "running":
        time.sleep(0.1)
    return {name: job.id for name, job in jobs.items()}


def begin_upload(port):
    body = safetensors.numpy.save({"x": np.zeros(2**20)})
    head = (
        "PUT /v1/tensors/cut HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer a\r\n"
        f"content-type: application/octet-stream\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(head.encode() + body[: 5 * 2**20])
    time.sleep(1)
    return connection


def main(checkout):
    sys.path.insert(0, checkout)
    import einfold
    from einfold.server.database import FORMAT_VERSION

    assert Path(einfold.__file__).is_relative_to(checkout)
    with tempfile.TemporaryDirectory() as folder:
        os.umask(0o022)
        (data := Path(folder, "data")).mkdir()  # A directory that existed kept its mode.
        with subprocess.Popen(
            [sys.executable, "-m", "einfold.cli", "serve", "--port", "0", "--data-dir", data],
            cwd=checkout,
            env=os.environ | {"EINFOLD_TOKENS": "ada:a,bo:b", "PYTHONPATH": checkout},
            stderr=subprocess.PIPE,
        ) as server:
            try:
                url = json.loads(server.stderr.readline())["url"]
                with einfold.Client(url, "a") as ada, einfold.Client(url, "b") as bo:
                    ids = store(einfold, FORMAT_VERSION, ada, bo, server)
                upload = begin_upload(int(url.rpartition(":")[2]))
            finally:
                for process in (server, *psutil.Process(server.pid).children()):
                    process.kill()
        upload.close()
        Path(folder, "jobs.json").write_text(json.dumps(ids))
        with tarfile.open(archive_of(FORMAT_VERSION), "w:xz") as archive:
            for name in ("data", "jobs.json"):
                archive.add(Path(folder, name), name)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
