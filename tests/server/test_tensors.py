import shutil
import subprocess

import numpy as np
import psutil
import pytest
import safetensors.numpy

import einfold
from tests.oracle import assert_same
from tests.serving import BINARY, binary_request, problem, read_reply, until

MIB = 2**20


def test_a_tensor_is_put_listed_used_fetched_and_deleted(client):
    a = np.arange(6.0).reshape(2, 3)
    handle = client.put("a", a)
    assert (handle.name, handle.shape, handle.dtype) == ("a", (2, 3), a.dtype)
    gram = client.einsum_into("gram", "ij,kj->ik", handle, handle)
    assert client.tensors() == [handle, gram]
    assert_same(client.get(gram), a @ a.T)
    client.einsum_into("gram", "ij,jk", gram, gram)
    assert_same(client.get("gram"), a @ a.T @ a @ a.T)
    client.delete("a")
    for call in (client.get, client.delete, lambda name: client.einsum("ij", name)):
        with pytest.raises(KeyError, match="no tensor named 'a'"):
            call(handle)


def test_json_and_plain_safetensors_files_go_in_and_out(server, client):
    assert server.http.put("/v1/tensors/a", json=[[1, 2]]).json()["shape"] == [1, 2]
    assert safetensors.numpy.load(server.http.get("/v1/tensors/a").content)["tensor"].sum() == 3
    body = safetensors.numpy.save({"weights": np.ones(2, "f4")})
    server.http.put("/v1/tensors/a", content=body, headers=BINARY)
    reply = server.http.get("/v1/tensors/a", headers={"accept": "application/json"})
    assert reply.json() == {"shape": [2], "dtype": "float32", "data": [1, 1]}


def test_a_name_is_never_a_path(server, client):
    names = ["a/b", "/x", "a//b/", "A/b", "..x", "a?b#c%2F", "<b>", "名前 ×", "C:\\x", "x" * 200]
    for number, name in enumerate(names):
        client.put(name, number)
    assert [int(client.get(name)) for name in names] == list(range(len(names)))
    assert [handle.name for handle in client.tensors()] == sorted(names)
    for escaped in ["..%2F..%2Fx", "%2E%2E", "a%00", "a%0A", "%FF", "x" * 201, ""]:
        problem(server.http.put(f"/v1/tensors/{escaped}", json=1), 400)
    assert {len(path.stem) for path in server.files()} == {32}
    assert [path.name for path in server.data.parent.iterdir() if path.is_dir()] == ["data"]


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_work_keeps_the_value_that_it_started_with(server, client, change):
    client.put("a", np.full(1000, 2.0))
    operands = [{"ref": "a"}, {"tensor": "b"}]
    body = binary_request({"b": np.ones(1000)}, equation="i,i", operands=operands)
    with server.partial_request("POST", "/v1/einsum", body, 1000) as connection:
        until(lambda: server.metric("cache_bytes"))
        client.put("a", np.zeros(5)) if change == "replace" else client.delete("a")
        connection.sendall(body[1000:])
        assert safetensors.numpy.load(read_reply(connection)[1])["result"] == 2000
    until(lambda: server.metric("cache_bytes") == 0)


def test_acknowledged_writes_survive_a_kill_and_unfinished_ones_leave_nothing(start_server):
    server = start_server()
    client = server.client
    client.put("kept", [1, 2])
    client.einsum_into("made", "i,j", client.put("gone", [3]), [4], backend="numpy")
    client.delete("gone")
    body = safetensors.numpy.save({"x": np.ones(2 * MIB)})
    with server.partial_request("PUT", "/v1/tensors/kept", body, 9 * MIB):
        until(lambda: max(path.stat().st_size for path in server.files()) > MIB)
    until(lambda: len(server.files()) == 2)
    assert client.get("kept").tolist() == [1, 2]
    with server.partial_request("PUT", "/v1/tensors/kept", body, 9 * MIB):
        until(lambda: len(server.files()) == 3)
        server.kill()
    server.start()
    values = {handle.name: client.get(handle).tolist() for handle in client.tensors()}
    assert values == {"kept": [1, 2], "made": [[12]]}
    assert len(server.files()) == 2

    server.files()[0].write_bytes(b"damaged")
    server.files()[1].unlink()
    for name in values:
        with pytest.raises(einfold.StorageError):
            client.get(name)
        client.delete(name)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux's prlimit")
def test_a_disk_that_takes_no_more_leaves_the_old_value_whole(start_server):
    server = start_server()
    client = server.client
    handle = client.put("a", np.arange(1000))
    psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (MIB, MIB))
    with pytest.raises(einfold.StorageError, match="cannot write"):
        client.put("a", np.ones(2 * MIB))
    with pytest.raises(einfold.StorageError, match="cannot write"):
        client.einsum_into("a", "i->ii", handle)
    with pytest.raises(einfold.StorageError, match="cannot write"):
        client.submit("i->ii", handle).result()
    assert_same(client.get("a"), np.arange(1000))
    until(lambda: len(server.files()) == 1)
    assert server.http.get("/readyz").is_success
    log = (server.data / "einfold.sqlite-wal").stat().st_size
    psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (log, log))
    assert "database" in problem(server.http.get("/readyz"), 503)["detail"]


def test_a_name_is_not_an_operand_but_gives_one(server, client):
    client.put("a", [1, 2])
    assert client.einsum("i,i", client.tensor("a"), [3, 4]) == 11
    for call in (client.einsum, client.submit, client.plan):
        with pytest.raises(einfold.DTypeError, match=r"operand 1 .* client.tensor\('a'\)"):
            call("i,i", [3, 4], "a")
    with pytest.raises(einfold.DTypeError, match=r"client.tensor\('a'\)"):
        client.run(abs, "a")
    reply = server.http.post("/v1/einsum", json={"equation": "i", "operands": ["a"]})
    assert '{"ref": "a"}' in problem(reply, 422)["detail"]
    with pytest.raises(einfold.NotFoundError, match="no tensor named 'b'"):
        client.tensor("b")


def test_storage_and_loaded_copies_stay_within_their_budgets(start_server):
    server = start_server(max_cache_bytes=2 * MIB, max_storage_bytes="7MiB", max_stored_files=5)
    client = server.client
    handles = [client.put(name, np.full(MIB, ord(name), "u1")) for name in "abc"]
    large = client.put("large", np.ones(3 * MIB, "u1"))
    for handle in handles:
        assert client.einsum("i", handle)[-1] == ord(handle.name)
    assert client.einsum("i,i,i->i", *handles, backend="numpy")[0] == 97 * 98 * 99 % 256
    assert client.einsum("i", large).all()
    assert server.metric("cache_bytes") == 2 * MIB
    for path in server.files():  # What is loaded is not read again.
        path.rename(path.with_suffix(".hidden"))
    assert client.einsum("i", handles[1])[0] == ord("b")
    for path in server.files():
        path.rename(path.with_suffix(".safetensors"))

    client.put("large", np.zeros(3 * MIB, "u1"))
    for refused in (
        lambda: client.put("more", np.ones(MIB, "u1")),
        lambda: client.einsum_into("more", "i", large),
        lambda: client.submit("i", large),
    ):
        with pytest.raises(einfold.LimitError, match="max_storage_bytes=7"):
            refused()
    client.put("fifth", 0)
    reply = server.http.put("/v1/tensors/sixth", json=[0])
    assert problem(reply, 413)["limit"] == "max_stored_files"


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "data").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path / "data"]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield
    subprocess.run(["umount", tmp_path / "data"], check=True)


def test_a_full_disk_refuses_writes_and_can_be_freed_by_deleting(small_disk, start_server):
    server = start_server()
    client = server.client
    client.put("a", np.ones(4 * MIB, "u1"))
    with pytest.raises(einfold.StorageError, match="disk is full"):
        client.put("a", np.zeros(4 * MIB, "u1"))
    with pytest.raises(OSError, match="No space"):
        (server.data / "filler").write_bytes(bytes(8 * MIB))
    problem(server.http.get("/readyz"), 503)
    assert client.get("a").all()
    client.delete("a")
    until(lambda: server.http.get("/readyz").is_success)
    client.put("b", 1)
