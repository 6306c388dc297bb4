"""Seeded damage to good requests. Whatever is sent, the server never fails."""

import copy
import json
import os
import random

import numpy as np
import pytest

import einfold
from tests.serving import BINARY, JSON, binary_request, handwritten

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, -1, 1.5, 1e308, 2**31, 2**62, 2**63, 2**64, 10**400),
    *("", " ", "nan", "\ud800", "\0", "a\nb", "../x", "é" * 300, "...", "i->ii", ",", "[x]"),
    *("float16", "bfloat16", "complex128", "bool", "int8", "O", "a5", "f8,f8", "(2,)f8", ">f8"),
    *("F", "A", "no", "unsafe", "greedy", "dp", "optimal", "size", "tf32", "numpy", "BOOL", "C64"),
    *([], {}, [[]], [0], [0, 0], [[0, 1]], [[0], [0, 1]], [2**40, 2**40], [0, 2**62], [1] * 70),
    *([None], ["einsum_path"], {"ref": "fuzzed"}, {"tensor": "a"}, {"version": 1}),
]
KEYS = ["dtype", "dtypes", "optimize", "order", "casting", "minimize", "backend", "into", "\ud800"]
KEYS += ["alpha", "beta", "conjugate"]
DENSE = {"shape": [2, 3], "dtype": "float32", "data": [1, 2, 3, 4, 5, 6]}
CALL = {"equation": "ij,jk,k->i", "operands": [DENSE, [[1], [2], [3]], {"ref": "fuzzed"}]}
PLAN = {"equation": "ij,jk,kl->il", "shapes": [[2, 3], [3, 4], [4, 5]], "dtypes": ["int8"] * 3}
PROGRAM = einfold.Program.trace(
    einfold.grad(lambda x: einfold.einsum("[i+k],k,j->", x[0], einfold.take(x, [1, 2]), x[1] + 1)),
    np.ones((2, 3), np.float32),
)
DOCUMENTS = [
    ("POST", "/v1/programs", {"program": json.loads(PROGRAM.to_json()), "operands": [DENSE]}),
    ("POST", "/v1/einsum", CALL),
    (
        "POST",
        "/v1/einsum",
        CALL | {"equation": {"terms": [[0, "j"], ["j", None], [None]], "output": [0]}},
    ),
    ("POST", "/v1/jobs", CALL),
    ("POST", "/v1/plan", PLAN),
    ("POST", "/v1/plan", {"equation": "ab,cd,e->abcde", "shapes": [[2, 3], [4, 5], [6]]}),
    (
        "POST",
        "/v1/plan",
        PLAN
        | {
            "optimize": einfold.plan(
                "ij,jk,kl->il", (2, 3), (3, 4), (4, 5), backend="numpy"
            ).to_dict()
        },
    ),
    ("PUT", "/v1/tensors/other", DENSE),
]


def mutate(rng, document):
    document = copy.deepcopy(document)
    for _ in range(rng.randint(1, 2)):
        parent = document
        while parent:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if isinstance(parent[key], list | dict) and parent[key] and rng.random() < 0.7:
                parent = parent[key]
                continue
            if rng.random() < 0.1:
                del parent[key]
            elif isinstance(parent, dict) and rng.random() < 0.5:
                parent[rng.choice(KEYS)] = copy.deepcopy(rng.choice(ODD_VALUES))
            else:
                parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
            break
    return document


@pytest.fixture
def send(server, client):
    client.put("fuzzed", np.ones(1))

    statuses = set()

    def send(method, path, body, headers):
        reply = server.http.request(method, path, content=body, headers=headers)
        assert reply.status_code < 500, body
        assert reply.is_success or reply.json()["detail"], body
        statuses.add(reply.status_code)

    yield send
    assert {200, 202, 400, 422} <= statuses, "the damage must reach every depth of the server"


def test_damaged_json_is_never_a_server_error(send):
    rng = random.Random(0)
    for _ in range(2 * ROUNDS):
        method, path, document = rng.choice(DOCUMENTS)
        send(method, path, json.dumps(mutate(rng, document)), JSON)


def test_a_damaged_safetensors_body_is_never_a_server_error(send):
    rng = random.Random(0)
    good = binary_request({"a": np.ones((2, 3)), "b": np.ones(3, "f4")}, equation="ij,j->i")
    start = 8 + int.from_bytes(good[:8], "little")
    header = json.loads(good[8:start])
    content = json.loads(header["__metadata__"]["einfold"]) | {"complex": []}
    for _ in range(ROUNDS):
        at = rng.randrange(start)
        metadata = {"__metadata__": {"einfold": json.dumps(mutate(rng, content))}}
        body = rng.choice(
            [
                good[:at] + rng.randbytes(rng.randint(0, 2)) + good[at + 1 :],
                handwritten(mutate(rng, header), good[start:]),
                handwritten(header | metadata, good[start:]),
            ]
        )
        route = rng.choice([("POST", "/v1/einsum"), ("POST", "/v1/jobs"), ("PUT", "/v1/tensors/x")])
        send(*route, body, BINARY)
