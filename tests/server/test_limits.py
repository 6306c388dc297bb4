import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from opt_einsum.testing import rand_equation

import einfold
from tests.serving import (
    BINARY,
    JSON,
    PRODUCT,
    Server,
    binary_request,
    handwritten,
    problem,
    read_reply,
    slow_product,
    until,
)

MIB = 2**20
EQUATION_OF_40, SHAPES_OF_40 = rand_equation(40, 6, seed=0)


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    settings = {
        "max_body_bytes": "20MiB",
        "max_json_bytes": "64KiB",
        "max_operands": 50,
        "max_search_seconds": 1,
        "max_multiply_adds": 2e9,
        "max_job_multiply_adds": 1e10,
        "max_memory_bytes": "24MiB",
        "max_requests": 4,
        "max_running": 1,
        "max_wait_seconds": 0.2,
        "max_queued_jobs": 1,
    }
    with Server(tmp_path_factory.mktemp("tight"), **settings) as server:
        server.client = server.connect(retries=0)
        yield server


def assert_past(reply, limit):
    document = problem(reply, 413)
    assert document["limit"] == limit
    assert limit in document["detail"]


def test_the_limits_are_reported(tight):
    limits = tight.client.capabilities()["limits"]
    assert (limits["max_memory_bytes"], limits["max_operands"]) == (24 * MIB, 50)


def test_a_tiny_body_that_asks_for_a_huge_result_is_refused(server):
    request = {"equation": "a,b,c,d,e,f->abcdef", "operands": [[1] * 100] * 6}
    assert_past(server.http.post("/v1/einsum", json=request), "max_memory_bytes")
    assert_past(server.http.post("/v1/jobs", json=request), "max_memory_bytes")
    with pytest.raises(einfold.OutOfMemoryError) as caught:
        server.client.einsum("i->iiiiii", np.ones(1000))
    assert caught.value.limit == "max_memory_bytes"


@pytest.mark.parametrize("strategy", ["optimal", "OPTIMAL", "branch-all"])
def test_an_exhaustive_search_of_40_tensors_is_refused_without_being_tried(server, strategy):
    request = {"equation": EQUATION_OF_40, "shapes": SHAPES_OF_40, "optimize": strategy}
    assert_past(server.http.post("/v1/plan", json=request), "max_exhaustive_operands")


def test_a_search_that_runs_too_long_is_killed(tight):
    with pytest.raises(einfold.LimitError, match="max_search_seconds"):
        tight.client.plan(EQUATION_OF_40, *SHAPES_OF_40, optimize="dp")
    until(lambda: not tight.workers())


@pytest.mark.parametrize("depth", [100, 5_000, 200_000])
def test_deeply_nested_json_is_refused(server, depth):
    body = '{"equation": "i", "operands": [' + "[" * depth + "]" * depth + "]}"
    assert_past(server.http.post("/v1/einsum", content=body, headers=JSON), "max_nesting")


def test_a_header_that_lies_about_its_own_length_or_its_tensors_is_refused(server):
    def put(body):
        return server.http.put("/v1/tensors/x", content=body, headers=BINARY)

    def claim(count):
        return handwritten({"x": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}})

    assert_past(put((2**60).to_bytes(8, "little") + b"{}"), "max_header_bytes")
    assert_past(put(claim(2**50)), "max_body_bytes")
    assert "Content-Length" in problem(put(claim(2**30)), 400)["detail"]


def test_a_body_is_refused_on_its_length_or_header_before_its_data_comes(tight):
    for length, equation, limit in [(21 * MIB, "i", "max_body"), (MIB, "i->ii", "max_memory")]:
        body = binary_request({"a": np.ones(length, "u1")}, equation=equation)
        with tight.partial_request("POST", "/v1/einsum", body, 1000) as connection:
            status, reply = read_reply(connection)
        assert (status, json.loads(reply)["limit"]) == (413, f"{limit}_bytes")


def test_the_client_hears_of_a_refusal_before_it_uploads(tight, capsys):
    client, array = tight.connect(retries=0, progress=True), np.ones(15 * MIB, "u1")
    with pytest.raises(einfold.LimitError, match="max_body_bytes=20"):
        client.put("large", np.ones(40 * MIB, "u1"))
    with pytest.raises(einfold.OutOfMemoryError):
        client.submit("i->i", array)
    with tight.partial_request(
        "POST", "/v1/einsum", binary_request({"a": array}, equation="i->"), 1000
    ):
        until(lambda: tight.metric("memory_bytes") >= 15 * MIB)
        with pytest.raises(einfold.OverloadError):
            client.einsum("i->", array)
    assert "upload" not in capsys.readouterr().err
    client.einsum("i->", array)
    assert "upload" in capsys.readouterr().err


def test_a_check_runs_and_stores_nothing(tight):
    def state():
        return tight.client.tensors(), tight.metric("jobs"), tight.metric("storage_bytes")

    before, check = state(), {"einfold-check": "1"}
    for method, path, request in [
        ("PUT", "/v1/tensors/x", {}),
        ("POST", "/v1/einsum", {"into": "x"}),
        ("POST", "/v1/jobs", {}),
    ]:
        header = binary_request({"a": np.ones(9)}, equation="i", **request)[:-72]
        reply = tight.http.request(method, path, content=header, headers=BINARY | check)
        assert reply.status_code == 204
        document = [1] if method == "PUT" else PRODUCT | request
        assert tight.http.request(method, path, json=document, headers=check).status_code == 204
    assert state() == before


def test_json_of_unknown_length_is_cut_off_at_the_limit(tight):
    pieces = iter([b" " * 1024] * 100)
    assert_past(tight.http.post("/v1/einsum", content=pieces, headers=JSON), "max_json_bytes")


def test_operands_and_equations_are_counted(server, tight):
    request = {"equation": "," * 50, "operands": [1] * 51}
    assert_past(tight.http.post("/v1/einsum", json=request), "max_operands")
    request = {"equation": " " * 1_000_001, "operands": [1]}
    assert_past(server.http.post("/v1/einsum", json=request), "max_equation_length")


def test_requests_and_jobs_have_limits_of_their_own_on_multiply_adds(tight):
    matrix = np.ones((700, 700), "f4")

    def chain(count):
        return [each for at in range(count) for each in (matrix, [at, at + 1])]

    with pytest.raises(einfold.LimitError, match=r"max_multiply_adds.*as a job"):
        tight.client.einsum(*chain(20), optimize=False)
    with pytest.raises(einfold.LimitError, match="max_job_multiply_adds"):
        tight.client.submit(*chain(40), optimize=False)


def test_sums_over_windows_count_as_multiply_adds_and_so_do_slow_taps(tight):
    with pytest.raises(einfold.LimitError, match="max_multiply_adds"):
        tight.client.einsum("[x+k+l]->x", np.ones(9000), sizes={"k": 3000, "l": 3000})
    with pytest.raises(einfold.LimitError, match="max_multiply_adds"):
        tight.client.einsum("xy->[x+y][x-y]", np.ones((100, 100)))


def test_a_job_that_fits_only_in_one_piece_is_run_so(tight):
    tall, wide = np.ones((1500, 2)), np.ones((2, 1500))  # Their product takes 17 MiB.
    job = tight.client.submit("ij,jk,kl->il", tall, wide, tall, optimize=False)
    assert (job.result() == 3000).all()


def test_left_to_right_needs_no_memory_for_its_large_intermediate(tight):
    a, weights = np.ones((2000, 60)), np.ones(2000)  # An intermediate takes 55 MiB.
    arguments, options = ("ni,n,nj,n->ij", a, weights, a, weights), {"backend": "numpy"}
    assert (tight.client.einsum(*arguments, optimize=False, **options) == 2000).all()
    assert (tight.client.submit(*arguments, optimize=False, **options).result() == 2000).all()


def test_steps_that_do_not_fit_are_sliced_until_they_do(tight):
    def clique(*x):
        return einfold.einsum("ab,ac,ad,bc,bd,cd->", *x, backend="numpy")

    matrices = np.random.default_rng(0).integers(0, 2, (6, 150, 150)).astype(float)
    arguments, total = ("ab,ac,ad,bc,bd,cd->", *matrices), clique(*matrices)
    assert einfold.plan(*arguments, backend="numpy").peak_bytes > 24 * MIB
    for options in ({"backend": "numpy"}, {"backend": "numpy", "memory_limit": "1GiB"}):
        assert tight.client.einsum(*arguments, **options) == total
    assert tight.client.run(clique, *matrices) == total
    job = tight.client.submit(*arguments, backend="numpy")
    assert job.result() == total and job.progress().slice_count > 1


def test_a_program_fits_if_its_large_values_can_be_fused_away(tight):
    def smoothed(x):
        for _ in range(2):
            x = np.exp(-((x[:, None] - x) ** 2)) @ x / len(x)
        return x

    x = np.random.default_rng(0).random(2000)  # Its square takes 31 MiB.
    np.testing.assert_allclose(tight.client.run(smoothed, x), smoothed(x))
    np.testing.assert_allclose(tight.client.submit(smoothed, x).result(), smoothed(x))
    with pytest.raises(einfold.OutOfMemoryError, match="max_memory_bytes"):
        tight.client.run(smoothed, x, backend="numpy")


def test_concurrent_requests_share_one_memory_budget(tight):
    array = np.ones(15 * MIB // 8)
    body = binary_request({"a": array}, equation="i->")
    with tight.partial_request("POST", "/v1/einsum", body, 1000):
        until(lambda: tight.metric("memory_bytes") >= 15 * MIB)
        reply = tight.http.post("/v1/einsum", content=body, headers=BINARY)
        assert problem(reply, 503)["limit"] == "max_memory_bytes"
        assert int(reply.headers["retry-after"]) > 0
        assert tight.http.post("/v1/einsum", json=PRODUCT).status_code == 200
    until(lambda: tight.metric("memory_bytes") == 0)
    assert tight.http.post("/v1/einsum", content=body, headers=BINARY).status_code == 200


def test_too_many_open_requests_get_503_but_the_probes_answer(tight):
    with ExitStack() as connections:
        for _ in range(4):
            connections.enter_context(tight.partial_request("PUT", "/v1/tensors/x", b"0" * 99, 0))
        until(lambda: tight.metric("open_requests") == 5)
        with pytest.raises(einfold.OverloadError, match="max_requests=4"):
            tight.client.tensors()
        assert tight.http.get("/healthz").is_success
        assert tight.http.get("/readyz").is_success
    until(lambda: tight.metric("open_requests") == 1)


def test_a_long_contraction_holds_up_neither_the_probe_nor_small_calls(tight):
    arguments, options = slow_product(1200)
    with ThreadPoolExecutor() as threads:
        long = threads.submit(tight.client.einsum, *arguments, **options)
        until(lambda: tight.metric("running"))
        assert tight.http.get("/healthz").is_success
        assert tight.client.einsum("i,i", [1, 2], [3, 4], backend="numpy") == 11
        assert not long.done()
        assert long.result().shape == (1200, 1200)


def test_a_full_job_queue_gets_429(tight):
    arguments, options = slow_product(2000)
    job = tight.client.submit(*arguments, **options)
    reply = tight.http.post("/v1/jobs", json=PRODUCT)
    job.cancel()
    assert problem(reply, 429)["limit"] == "max_queued_jobs"
    assert "retry-after" in reply.headers
    assert tight.client.submit("i->", [1, 2]).result() == 3


def test_a_client_that_stalls_in_either_direction_loses_its_memory(start_server):
    server = start_server(max_stall_seconds=0.2)
    body = binary_request({"a": np.ones(3000)}, equation="i->ii")
    with server.partial_request("POST", "/v1/einsum", body, 1000) as connection:
        assert read_reply(connection)[0] == 408
    with server.partial_request("POST", "/v1/einsum", body, len(body)) as connection:
        connection.recv(1, socket.MSG_PEEK)
        until(lambda: server.metric("memory_bytes") == 0)
