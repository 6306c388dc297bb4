import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import einfold
from tests.oracle import assert_same, expected, random_array, random_equation
from tests.serving import BINARY, JSON, PRODUCT, binary_request, problem


def test_a_json_request_gets_a_json_reply(server):
    reply = server.http.post("/v1/einsum", json=PRODUCT)
    assert reply.json() == {"result": {"shape": [2, 1], "dtype": "int64", "data": [17, 39]}}


def test_alpha_is_a_number_or_a_pair(server):
    reply = server.http.post("/v1/einsum", json=PRODUCT | {"alpha": [0, 2], "conjugate": [0]})
    assert reply.json()["result"]["data"] == [[0, 34], [0, 78]]
    for alpha in (None, "2", [], [1, 2, 3], [[1], 2], {"re": 1}, 10**400):
        reply = server.http.post("/v1/einsum", json=PRODUCT | {"alpha": alpha})
        assert (reply.status_code, "alpha" in reply.json()["detail"]) == (422, True), alpha
    assert server.http.post("/v1/einsum", json=PRODUCT | {"beta": 1}).status_code == 422


def test_complex_data_is_pairs_and_large_integers_are_exact(server):
    operand = {"shape": [2], "dtype": "complex128", "data": [[1, 2], [0, "inf"]]}
    request = {"equation": "i->i", "operands": [operand | {"shape": [2.0]}]}
    reply = server.http.post("/v1/einsum", json=request)
    assert reply.json()["result"] == operand
    reply = server.http.post("/v1/einsum", json={"equation": ",", "operands": [2**62 + 1, 1]})
    assert reply.json()["result"] == {"shape": [], "dtype": "int64", "data": [2**62 + 1]}


@pytest.mark.parametrize("length", [30, 300])
def test_large_json_is_read_and_written_whole(server, length):
    a = np.random.default_rng(0).random((length, length))
    reply = server.http.post("/v1/einsum", json={"equation": "ij->ji", "operands": [a.tolist()]})
    assert reply.json()["result"]["data"] == a.T.ravel().tolist()


def test_the_safetensors_library_alone_is_a_client(server):
    a, b = np.arange(6, dtype="i1").reshape(2, 3), np.arange(3.0)
    body = binary_request({"a": a, "b": b}, equation="ij,j->i")
    reply = server.http.post("/v1/einsum", content=body, headers=BINARY)
    assert_same(safetensors.numpy.load(reply.content)["result"], a @ b)


def test_accept_chooses_the_format_of_the_reply(server):
    reply = server.http.post("/v1/einsum", json=PRODUCT, headers={"accept": BINARY["content-type"]})
    assert safetensors.numpy.load(reply.content)["result"].tolist() == [[17], [39]]
    body = binary_request({"a": np.ones(3)}, equation="i,i", operands=[{"tensor": "a"}, [1, 2, 3]])
    reply = server.http.post(
        "/v1/einsum", content=body, headers=BINARY | {"accept": "application/json"}
    )
    assert reply.json()["result"]["data"] == [6.0]


def test_a_body_of_unknown_length_may_come_a_byte_at_a_time(server):
    body = binary_request({"a": np.arange(4.0)}, equation="i->")
    pieces = (body[at : at + 1] for at in range(len(body)))
    reply = server.http.post("/v1/einsum", content=pieces, headers=BINARY)
    assert safetensors.numpy.load(reply.content)["result"] == 6


def test_any_byte_but_zero_is_a_true_bool(server):
    a, b = np.array([2, 0], "u1").view(bool), np.array([1, 1], bool)
    body = binary_request({"a": a, "b": b}, equation="i,i->i")
    reply = server.http.post("/v1/einsum", content=body, headers=BINARY)
    assert reply.content[-2:] == b"\1\0"


def test_a_plan_has_exact_costs_past_64_bits_and_can_be_sent_back(server):
    request = {"equation": "ij,jk->ik", "shapes": [[2**30 + 1] * 2] * 2}
    assert server.http.post("/v1/plan", json=request).json()["multiply_adds"] == (2**30 + 1) ** 3
    plan = server.http.post("/v1/plan", json=request | {"shapes": [[2, 2], [2, 1]]}).json()
    assert server.http.post("/v1/einsum", json=PRODUCT | {"optimize": plan}).status_code == 200


@pytest.mark.parametrize(
    ("given", "operand"),
    [
        ({"dtype": "float32"}, "float32"),
        ({"dtype": "float32", "dtypes": "int8"}, "int8"),
        ({}, "float64"),
    ],
)
def test_shapes_without_dtypes_take_the_dtype_of_the_result(server, given, operand):
    request = {"equation": "i,i", "shapes": [[2], [2]], **given}
    plan = server.http.post("/v1/plan", json=request).json()
    assert [each["dtype"] for each in plan["operands"]] == [operand] * 2
    assert plan["output"]["dtype"] == given.get("dtype", "float64")


def test_max_times_refuses_negative_values_on_every_route(server, client):
    x, y, options = np.array([1.0, 2]), np.array([-3.0, -4]), {"semiring": "max-times"}

    def best(a, b):
        return einfold.einsum("i,j->", a, b, **options)

    for call in (
        lambda b: client.einsum("i,j->", x, b, **options),
        lambda b: client.get(client.einsum_into("z", "i,j->", x, client.put("b", b), **options)),
        lambda b: client.submit("i,j->", x, b, **options).result(),
        lambda b: client.run(best, x, b),
        lambda b: client.submit(best, x, b).result(),
    ):
        assert call(-y) == 8  # What is cached for this call must not let the next one through.
        with pytest.raises(einfold.OptionError, match="no negative values, but operand 1"):
            call(y)
    request = {"equation": "i,j->", "operands": [[-1, -2.0], [-3, -4]], **options}
    assert "negative" in problem(server.http.post("/v1/einsum", json=request), 422)["detail"]


def test_a_problem_stays_short_whatever_the_request_holds(server):
    request = {"equation": f"i->[{'x' * 100_000}]", "operands": [[1]]}
    detail = problem(server.http.post("/v1/einsum", json=request), 422)["detail"]
    assert "xxx" in detail and len(detail) < 3000


@pytest.mark.parametrize(
    ("change", "status", "kind", "cause"),
    [
        ({"equation": "ij,jk->i$"}, 422, "equation", "column 9"),
        ({"equation": "ij,kj->ik,"}, 422, "equation", "not allowed in the output"),
        ({"equation": None}, 400, "request", "equation"),
        ({"operands": [[[1, 2]], [[1], [2], [3]]]}, 422, "shape", "size 2 in operand 0"),
        ({"operands": [[[1, 2], [3]], [[1]]]}, 422, "shape", "operand 0"),
        ({"operands": [[[1]], {"shape": [1, 1], "data": [1]}]}, 400, "request", "operand 1, dtype"),
        ({"operands": [[[1]], {"ref": "absent"}]}, 404, "not-found", "'absent'"),
        ({"operands": [[[1]], {"tensor": "b"}]}, 400, "request", "'b'"),
        ({"dtype": "longdouble"}, 422, "dtype", "over HTTP"),
        ({"dtype": "object"}, 422, "dtype", "over HTTP"),
        ({"dtype": "int8", "operands": [[[300]], [[1]]]}, 422, "dtype", "int64 to int8"),
        ({"optimise": True}, 422, "argument", "'optimise'"),
        ({"optimize": "best"}, 422, "option", "'best'"),
        ({"optimize": [[0, 5]]}, 422, "path", "(0, 5)"),
        ({"backend": "cuda"}, 422, "device", "--backend cpu"),
    ],
)
def test_a_bad_request_gets_a_problem_that_names_the_cause(server, change, status, kind, cause):
    document = problem(server.http.post("/v1/einsum", json=PRODUCT | change), status)
    assert document["type"] == f"urn:einfold:problem:{kind}"
    assert cause in document["detail"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:20], lambda b: b[:3]]
)
def test_a_binary_body_of_the_wrong_length_is_refused(server, damage, chunked):
    body = damage(binary_request({"a": np.ones(3)}, equation="i->"))
    reply = server.http.post(
        "/v1/einsum", content=iter([body]) if chunked else body, headers=BINARY
    )
    assert "tensors" in problem(reply, 400)["detail"]


def test_unknown_routes_and_methods_and_broken_json_get_problems_too(server):
    problem(server.http.get("/v2/einsum"), 404)
    problem(server.http.get("/v1/einsum"), 405)
    reply = server.http.post("/v1/einsum", content=json.dumps(PRODUCT)[:-1], headers=JSON)
    assert "line 1" in problem(reply, 400)["detail"]


def test_32_clients_at_once_all_get_right_answers_and_the_probe_answers(server, client):
    shared = random_array(np.random.default_rng(0), (300, 300))
    handle, together = client.put("shared", shared), threading.Barrier(32)

    def work(seed):
        rng = np.random.default_rng(seed)
        together.wait()
        for _ in range(3):
            equation, shapes = random_equation(rng)
            operands = [random_array(rng, shape) for shape in shapes]
            assert_same(client.einsum(equation, *operands), expected(equation, *operands))
            own = random_array(rng, (300, 300))
            client.einsum_into(f"of {seed}", "ij,jk->ik", handle, own)
            assert_same(client.get(f"of {seed}"), shared @ own)
            assert server.http.get("/healthz").status_code == 200

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(work, range(32)))


@pytest.mark.gpu
def test_a_cuda_server_contracts_keeps_tensors_on_the_device_and_runs_jobs(start_server):
    server = start_server(backend="cuda")
    client, rng = server.client, np.random.default_rng(0)
    assert client.capabilities()["devices"] == ["cpu", "cuda:0"]
    assert "on cuda" in str(client.plan("ij,jk", (9, 9), (9, 9), optimize="greedy"))
    for dtype in ("f4", "f2", "c16", "i8", "?", "bfloat16"):
        a, b = random_array(rng, (30, 40), dtype), random_array(rng, (40, 5), dtype)
        handle = client.put("a", a)
        for equation in ("ij,jk->ik", "ij,jk->"):
            assert_same(client.einsum(equation, handle, b), expected(equation, a, b))
        assert_same(client.einsum("ij->ji", handle), a.T)
        assert_same(client.einsum("ij,jk", handle, b, backend="cpu"), expected("ij,jk", a, b))
    assert server.metric("cache_bytes") == a.nbytes
    a = random_array(rng, (2000, 2000))
    assert_same(client.submit("ij,jk,kl->li", a, a, client.put("a", a)).result(), (a @ a @ a).T)
    with pytest.raises(einfold.OutOfMemoryError):
        client.einsum("i,j,k->ijk", *[np.ones(10_000)] * 3)


def test_a_number_that_overflows_is_refused_but_a_named_infinity_is_not(server):
    def post(operand):
        body = f'{{"equation": "i", "operands": [{operand}]}}'
        return server.http.post("/v1/einsum", content=body, headers=JSON)

    for operand in ("[1e999]", '{"shape": [1], "dtype": "complex64", "data": [[0, -1e999]]}'):
        assert "cannot hold" in problem(post(operand), 422)["detail"]
    for operand in (
        '[1, "-inf"]',
        "[1, -Infinity]",
        '{"shape": [2], "dtype": "float16", "data": [1, -Infinity]}',
    ):
        assert post(operand).json()["result"]["data"] == [1, "-inf"]
