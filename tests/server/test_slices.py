import socket

import numpy as np
import pytest

import einfold
from tests.oracle import random_array
from tests.serving import PRODUCT, problem, until

CLIQUE = "ab,ac,ad,bc,bd,cd->"
OPERANDS = [random_array(np.random.default_rng(seed), (30, 30)) for seed in range(6)]
TOTAL = np.einsum(CLIQUE, *OPERANDS)
ENDLESS = [np.ones((150, 150))] * 6  # With max_size=1, half a billion chunks.


@pytest.mark.parametrize("limit", [{"memory_limit": "40KiB"}, {"max_size": 900}])
def test_limits_cross_the_wire_and_so_does_the_sliced_plan(client, limit):
    local = einfold.plan(CLIQUE, *OPERANDS, seed=3, **limit)
    remote = client.plan(CLIQUE, *OPERANDS, seed=3, **limit)
    assert remote.slice_count > 1 and str(remote) == str(local)
    assert str(client.plan(CLIQUE, *OPERANDS, optimize=remote)) == str(local)
    assert client.einsum(CLIQUE, *OPERANDS, **limit) == TOTAL
    assert client.einsum(CLIQUE, *OPERANDS, optimize=remote) == TOTAL


def test_a_limit_that_cannot_be_met_raises_what_a_local_call_would(client):
    with pytest.raises(einfold.OutOfMemoryError, match="the least memory_limit that would do"):
        client.einsum(CLIQUE, *OPERANDS, memory_limit=1)


def test_a_search_longer_than_the_server_allows_is_refused_at_once(client):
    with pytest.raises(einfold.LimitError, match="time_limit=31 is past max_search_seconds=30"):
        client.plan(CLIQUE, *OPERANDS, time_limit=31)


def test_passes_count_against_the_limit_on_work(client):
    with pytest.raises(einfold.LimitError, match="max_multiply_adds"):
        client.einsum(CLIQUE, *ENDLESS, max_size=1)


def test_an_empty_sum_costs_nothing_whatever_its_steps_would(client):
    operands = [np.ones(100_000, np.int8)] * 3 + [np.ones(0)]
    equation = "a,b,c,z,a,b,c->"
    assert client.einsum(equation, *operands, *operands[:3]) == 0


@pytest.mark.parametrize("option", [{"executor": "cluster"}, {"progress": True}])
def test_a_request_cannot_name_a_cluster_or_ask_for_a_bar(server, option):
    refusal = problem(server.http.post("/v1/einsum", json=PRODUCT | option), 422)
    assert next(iter(option)) in refusal["detail"]


def test_a_job_counts_its_slices_and_is_cancelled_among_them(client):
    job = client.submit(CLIQUE, *ENDLESS, max_size=1)
    now = until(lambda: (progress := job.progress()).slices_done and progress)
    assert now.fraction == now.slices_done / now.slice_count < 1
    assert job.cancel().state == "cancelled"


def test_jobs_run_their_slices_on_the_servers_cluster(start_server, cluster):
    def tasks():
        return cluster.run(lambda dask_worker: len(dask_worker.state.executing)).values()

    cluster.wait_for_workers(2)
    # Either job's working memory alone is past the server's budget.
    client = start_server(cluster=cluster.scheduler.address, max_memory_bytes="2MiB").client
    operands = [np.ones((100, 100))] * 6
    job = client.submit(CLIQUE, *operands, memory_limit="8MiB", backend="numpy")
    assert job.result(timeout=60) == 100**4
    assert job.progress().slices_done == job.progress().slice_count > 1

    def function(*matrices):
        return 2 * einfold.einsum(CLIQUE, *matrices, backend="numpy") + 1

    assert client.submit(function, *OPERANDS, max_size=900).result(timeout=60) == 2 * TOTAL + 1
    for endless in (CLIQUE, function):
        job = client.submit(endless, *ENDLESS, max_size=1)
        until(lambda: all(tasks()))
        job.cancel()
        until(lambda: not any(tasks()))


@pytest.mark.parametrize("is_program", [False, True])
def test_a_job_on_the_cluster_keeps_its_slices_when_the_server_is_killed(
    start_server, cluster, is_program
):
    def doubled(*matrices):
        return 2 * einfold.einsum(CLIQUE, *matrices, max_size=1)

    server = start_server(cluster=cluster.scheduler.address, checkpoint_seconds=0.01)
    client, folder = server.client, server.data / "checkpoints"
    if is_program:
        job = client.submit(einfold.Program.trace(doubled, *ENDLESS), *ENDLESS)
    else:
        job = client.submit(CLIQUE, *ENDLESS, max_size=1)
    before = until(lambda: job.progress().fraction)
    for _ in range(2):  # Once two more have gone, a recorded checkpoint is past that.
        files = set(until(lambda: list(folder.iterdir())))
        until(lambda files=files: files.isdisjoint(folder.iterdir()))
    server.kill()
    server.start()
    resumed = job.progress().fraction
    assert resumed >= before
    until(lambda: job.progress().fraction > resumed)
    assert not any("checkpoint is lost" in line["message"] for line in server.log())
    job.cancel()


def test_a_cluster_that_cannot_be_reached_fails_the_job(start_server, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "0.2s")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        client = start_server(cluster=f"tcp://127.0.0.1:{silent.getsockname()[1]}").client
        with pytest.raises(einfold.DeviceError, match="cluster cannot be reached"):
            client.submit(CLIQUE, *OPERANDS, max_size=900).result(timeout=60)


def test_a_scaled_einsum_gives_what_a_local_one_does(server, client):
    huge = [2.0**500 * each for each in OPERANDS]
    for mantissa, exponent in (
        client.scaled_einsum(CLIQUE, client.put("a", huge[0]), *huge[1:]),
        client.job(client.submit(CLIQUE, *huge, scaled=True, max_size=900).id).result(),
    ):
        assert (type(mantissa), type(exponent)) == (np.float64, int)
        assert np.ldexp(mantissa, exponent - 3000) == TOTAL
    half = np.full((2, 300), 300, np.float16)
    mantissa, exponent = client.scaled_einsum("ij,kj", half, half, backend="numpy")
    assert mantissa.dtype == np.float16
    assert np.allclose(np.ldexp(mantissa.astype(float), exponent), 300**3, rtol=1e-3)
    reply = server.http.post("/v1/einsum", json=PRODUCT | {"scaled": True}).json()
    assert np.ldexp(reply["result"]["data"], reply["exponent"]).tolist() == [17, 39]
    with pytest.raises(einfold.OptionError, match="adds its operands"):
        client.submit("i->", [1.0], scaled=True, semiring="max-plus")
    with pytest.raises(einfold.ArgumentError, match="no alpha or into"):
        client.submit("i->", [1.0], scaled=True, into="a")
