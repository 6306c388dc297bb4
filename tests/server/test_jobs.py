from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import einfold
from tests.oracle import BFLOAT16, assert_same, expected, random_array
from tests.serving import BINARY, PRODUCT, binary_request, is_gone, problem, slow_product, until


def submit_slow(client, length):
    arguments, options = slow_product(length)
    return client.submit(*arguments, **options)


def test_a_job_in_json_is_followed_to_its_result(server):
    reply = server.http.post("/v1/jobs", json=PRODUCT)
    assert reply.status_code == 202
    path = reply.headers["location"]
    until(lambda: server.http.get(path).json()["state"] == "done")
    assert server.http.get(f"{path}/result").json()["result"]["data"] == [17, 39]
    assert server.http.delete(path).json()["state"] == "cancelled"
    assert "cancelled" in problem(server.http.get(f"{path}/result"), 409)["detail"]
    problem(server.http.get("/v1/jobs/absent"), 404)


def test_a_job_returns_what_a_local_call_would(client):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (4, 5), BFLOAT16), random_array(rng, (5, 6), BFLOAT16, "F")
    job = client.submit(client.put("a", a), [..., "j"], b, ["j", 7], [..., 7], order="F")
    for each in (job, client.job(job.id)):
        assert_same(each.result(), expected("ij,jk", a, b))
        assert each.result().flags.f_contiguous
    assert job.progress().fraction == 1
    total = client.submit("i,i", [1j, 2], [3, 4], backend="numpy").result()
    assert (type(total), total) == (np.complex128, 8 + 3j)
    merged = client.submit("(ij),jk->(ki)", np.arange(6), np.eye(3, dtype=int), max_size=2)
    assert merged.result().tolist() == [0, 3, 1, 4, 2, 5]


def test_progress_shows_inside_one_step_and_cancelling_ends_the_process(start_server):
    server = start_server()
    client = server.client
    running, queued = submit_slow(client, 2100), submit_slow(client, 2100)
    last = client.submit("i->", client.put("a", [1, 2]), backend="numpy")
    client.put("a", [5, 6])
    now = until(lambda: (progress := running.progress()).fraction and progress)
    assert now.fraction < 1 and now.elapsed_seconds > 0 and now.remaining_seconds > 0
    now = queued.progress()
    assert (now.state, now.elapsed_seconds, now.remaining_seconds) == ("queued", 0, None)
    with pytest.raises(TimeoutError, match="still running"):
        running.result(timeout=0.01)
    (worker,) = server.workers()
    assert queued.cancel().state == running.cancel().state == running.cancel().state == "cancelled"
    until(lambda: is_gone(worker), seconds=2)
    with pytest.raises(einfold.JobError, match="cancelled"):
        running.result()
    assert last.result() == 3, "it must have kept the value that it was submitted with"
    assert server.metric("memory_bytes") == 0
    until(lambda: len(server.files()) == 2)


def test_jobs_survive_a_kill_and_their_workers_do_not(start_server):
    def powers(a):
        for _ in range(4):
            a = a @ a % 2
        return {"power": a, "total": a.sum()}

    def submit_once():
        headers = {"idempotency-key": "once"}
        return server.http.post("/v1/jobs", json=PRODUCT, headers=headers).json()["id"]

    server = start_server(backend="numpy")
    client, matrix = server.client, slow_product(500)[0][1]
    finished = client.job(submit_once())
    finished.result()
    client.put("power", 0, shared=True)
    interrupted = client.submit(powers, matrix, into={"power": "power", "total": None})
    queued = client.submit("i->", client.put("a", [3, 4]))
    client.delete("a")
    assert until(lambda: interrupted.progress().fraction) < 1
    (worker,) = server.workers()
    server.kill()
    until(lambda: is_gone(worker))
    server.start()
    result, expected = client.job(interrupted.id).result(), powers(matrix.astype("f4"))
    assert result == {"power": client.tensor("power"), "total": expected["total"]}
    assert client.tensors(shared=True) == [client.tensor("power")]
    assert_same(client.get("power"), expected["power"].astype(np.int8))
    assert interrupted.progress().attempts == 2
    assert (finished.result().tolist(), queued.result()) == ([[17], [39]], 7)
    assert submit_once() == finished.id


def test_finished_jobs_expire_with_their_files(start_server):
    server = start_server(job_expiry_seconds=0.2)
    job = server.client.submit("i->", [1, 2], backend="numpy")
    until(lambda: server.http.get(f"/v1/jobs/{job.id}").status_code == 404)
    until(lambda: not server.files())
    assert server.client.capabilities()["storage_bytes"] == 0


def test_jobs_are_listed_newest_first_with_their_names_a_page_at_a_time(server, client):
    names = ["first", None, "<b>третий</b> & co"]
    jobs = [client.submit("i->", [1], name=name, backend="numpy") for name in names]
    jobs[-1].result()
    jobs[1].cancel()
    assert [(job.id, job.name) for job in client.jobs()[2::-1]] == [
        (job.id, name) for job, name in zip(jobs, names)
    ]
    assert [job.result() for job in client.jobs("done")[:2]] == [1, 1]
    assert client.jobs("cancelled")[0].id == jobs[1].id
    assert client.job(jobs[0].id).name == "first"
    paged, query = [], {"limit": 2}
    while query.get("before", 0) is not None:
        page = server.http.get("/v1/jobs", params=query).json()
        paged, query["before"] = paged + [job["id"] for job in page["jobs"]], page["next"]
    assert paged == [job.id for job in client.jobs()]
    with pytest.raises(einfold.RequestError, match=r"state.*'queued'"):
        client.jobs("finished")
    with pytest.raises(einfold.RequestError, match="cannot name a job"):
        client.submit("i->", [1], name="two\nlines")


def test_a_submit_whose_reply_is_lost_makes_one_job(client, monkeypatch):
    send, before = httpx.Client.send, len(client.jobs())

    def lose_the_reply(http, request, **options):
        reply = send(http, request, **options)
        if reply.status_code != 202:
            return reply
        monkeypatch.undo()
        reply.close()
        client.delete(operand)  # The repeat would no longer be admitted.
        raise httpx.ReadError("lost")

    operand, large = client.put("a", 2), np.ones(2**20)
    monkeypatch.setattr(httpx.Client, "send", lose_the_reply)
    assert client.submit("i,->", large, operand).result() == 2**21
    assert len(client.jobs()) == before + 1


def test_a_key_stands_for_one_request_even_while_that_is_still_coming(server):
    def post(body):
        return server.http.post("/v1/jobs", content=body, headers=BINARY | key)

    key = {"idempotency-key": "one"}
    body, other = (binary_request({"a": np.full(999, x)}, equation="i->") for x in (1, 2))
    with ThreadPoolExecutor() as threads:
        assert len({reply.json()["id"] for reply in threads.map(post, [body] * 4)}) == 1
    assert "another body" in problem(post(other), 422)["detail"]
