"""The commands that use a server."""

import json

import numpy as np
import pytest
import scipy.sparse as sp

from tests.serving import Server

A, B = np.arange(72.0).reshape(9, 8), np.arange(56.0).reshape(7, 8).T


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    settings = {"tokens": "ada:secret,bo:other", "max_multiply_adds": 1000, "backend": "numpy"}
    with Server(tmp_path_factory.mktemp("team"), **settings) as server:
        yield server


@pytest.fixture
def remote(command, team, monkeypatch):
    monkeypatch.setenv("EINFOLD_SERVER", team.url)
    monkeypatch.setenv("EINFOLD_TOKEN", "secret")
    return command


def test_work_on_a_server_is_a_request_or_else_a_job(command, team, monkeypatch):
    flags, files = ("--server", team.url, "-o", "c.npy"), team.files()
    assert "token" in command("run", "ij,jk", "a.npy", "b.npy", *flags).err
    monkeypatch.setenv("EINFOLD_TOKEN", "secret")
    assert command("run", "ij,jk", "a.npy", "b.npy", *flags) == (0, "", "")
    assert np.array_equal(np.load("c.npy"), A @ B)
    status, _, err = command("run", "ij,jk,lk", "a.npy", "b.npy", "b.npy", *flags, "--progress")
    assert (status, "job" in err, team.files()) == (0, True, files)
    assert np.array_equal(np.load("c.npy"), A @ B @ B.T)
    assert "504 multiply-adds" in command("plan", "ij,jk", "9x8", "b.npy", *flags[:2]).out


def test_a_sparse_tensor_is_listed_contracted_and_fetched(remote, team):
    client = team.connect("secret")
    handle = client.put("s", sp.csr_array(A))
    assert "71 entries" in remote("tensors").out
    assert remote("run", "ij,jk", "@s", "b.npy", "-o", "c.npy") == (0, "", "")
    assert np.array_equal(np.load("c.npy"), A @ B)
    assert "only an .npz file" in remote("tensors", "get", "s", "-o", "s.npy").err
    assert remote("tensors", "get", "s", "-o", "s.npz") == (0, "", "")
    assert np.array_equal(sp.load_npz("s.npz").toarray(), A)
    client.delete(handle)


def test_tensors_are_stored_shared_contracted_fetched_and_deleted(remote):
    as_bo = "--token", "other"
    assert remote("tensors", "put", "a", "a.npy", "--shared") == (0, "", "")
    assert remote("tensors", *as_bo, "put", "layer:0=b", "b.npy") == (0, "", "")
    assert remote("tensors").out.splitlines()[1].split() == [
        "a",
        "9x8",
        "float64",
        "576",
        "B",
        "ada",
    ]
    listed = json.loads(remote("tensors", "list", "--shared", "--json", *as_bo).out)
    assert listed == [{"name": "a", "shape": [9, 8], "dtype": "float64", "owner": "ada"}]
    assert "504 multiply-adds" in remote("plan", "ij,jk", "@a", "8x7").out
    assert remote("run", "ij,jk", "@ada:a", "@:layer:0=b", "-o", "@c", *as_bo) == (0, "", "")
    assert remote("tensors", "get", "c", "-o", "c.npy", *as_bo) == (0, "", "")
    assert np.array_equal(np.load("c.npy"), A @ B)
    assert remote("run", "ij,ij", "@a", "a.npy").out == f"{(A * A).sum()}\n"
    assert "only 'ada'" in remote("tensors", "delete", "@ada:a", *as_bo).err
    assert "no tensor named 'absent'" in remote("tensors", "delete", "a", "absent").err
    assert remote("tensors", "get", "@ada:a", *as_bo).out == f"{A}\n"
    assert remote("tensors", "delete", "a", "@a") == (0, "", "")
    assert remote("tensors", "--json").out == "[]\n"


def test_a_detached_job_is_listed_and_found_by_its_name_or_id(remote):
    first = remote("run", "ij,jk", "a.npy", "b.npy", "--detach", "--name", "night run").out.strip()
    assert remote("jobs", "result", "night run", "-o", "c.npy") == (0, "", "")
    assert np.array_equal(np.load("c.npy"), A @ B)
    row = remote("jobs", "--state", "done").out.splitlines()[1].split()
    assert row[:5] == [first[:8], "night", "run", "done", "100%"]
    assert first in remote("jobs", "show", first[:8]).out
    second = remote("run", "ij->", "a.npy", "--detach", "--name", "night run").out.strip()
    assert f"{second[:8]}, {first[:8]}" in remote("jobs", "cancel", "night run").err
    assert remote("jobs", "cancel", first) == (0, "", "")
    assert remote("jobs", "result", second).out == f"{A.sum()}\n"
    states = [job["state"] for job in json.loads(remote("jobs", "list", "--json").out)]
    assert states[:2] == ["done", "cancelled"]


def test_a_resident_value_past_the_range_of_the_dtype_is_refused(remote, team):
    client = team.connect("secret")
    handle = client.put("wide", np.array([np.inf, 1e39]))
    assert "holds 1e+39" in remote("run", "i->", "@wide", "--dtype", "float32").err
    client.put("wide", np.array([1, 2]))
    assert remote("run", "i->", "@wide", "--dtype", "int8").out == "3\n"
    client.delete(handle)


def test_a_mistake_about_a_server_is_named(command, team):
    for words, cause in [
        (["jobs"], "give --server URL"),
        (["run", "ij", "@a"], "give --server URL"),
        (["run", "ij", "a", "--server", team.url], "written @a"),
        (["run", "ij", "a.npy", "--name", "x"], "--detach"),
        (["run", "ij", "a.npy", "--detach", "-o", "c.npy"], "einfold jobs result"),
        (["jobs", "--server", team.url, "--token", "secret", "show", "x"], "no job"),
    ]:
        status, out, err = command(*words)
        assert (status, out, cause in err) == (1, "", True), err
