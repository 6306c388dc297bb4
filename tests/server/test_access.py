import json

import pytest

import einfold
from tests.serving import PRODUCT, Server, problem, slow_product, until

PUBLIC = {"/healthz", "/readyz"}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    tokens = "ada:first-secret, bo:second:secret,ada:third-secret"
    with Server(tmp_path_factory.mktemp("team"), tokens=tokens, log_level="debug") as server:
        yield server


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer first", "Basic first-secret"])
def test_every_route_but_the_probes_needs_a_token(team, authorization):
    paths = team.http.get("/openapi.json").json()["paths"]
    assert len(paths) == 12
    for path, methods in paths.items():
        for method in methods:
            reply = team.http.request(method, path, headers={"authorization": authorization})
            if path in PUBLIC:
                assert reply.is_success
            else:
                problem(reply, 401)
                assert reply.headers["www-authenticate"] == "Bearer"


def test_the_pages_need_no_token_and_any_host_name_will_do(team):
    for path in ("/inspect", "/inspect/inspector.js", "/docs"):
        assert team.http.get(path, headers={"host": "box.example"}).is_success
    problem(team.http.get("/inspect/app.py"), 404)


def test_owners_cannot_see_each_others_tensors_or_jobs(team):
    ada, bo = team.connect("first-secret"), team.connect("second:secret")
    handle, job = ada.put("a", [1]), ada.submit("i->", [1], backend="numpy")
    assert bo.tensors() == []
    for call in (bo.get, bo.delete, lambda x: bo.einsum("i", x), lambda x: bo.submit("i", x)):
        with pytest.raises(einfold.NotFoundError):
            call(handle)
    for method, suffix in [("GET", ""), ("DELETE", ""), ("GET", "/result")]:
        headers = {"authorization": "Bearer second:secret"}
        problem(team.http.request(method, f"/v1/jobs/{job.id}{suffix}", headers=headers), 404)
    bo.put("a", [2])
    assert (team.connect("third-secret").get("a"), job.result()) == ([1], 1)


def test_owners_take_turns_at_jobs(team):
    ada, bo = team.connect("first-secret"), team.connect("second:secret")
    arguments, options = slow_product(2500)
    first, second = (ada.submit(*arguments, **options) for _ in range(2))
    later = bo.submit("i->", [1, 2], backend="numpy")
    first.cancel()
    assert later.result() == 3
    assert second.progress().state in ("queued", "running")
    second.cancel()


def test_secrets_reach_neither_the_log_nor_the_workers(team):
    with pytest.raises(PermissionError, match="not one of"):
        team.connect("wrong-secret").tensors()
    team.connect("first-secret").plan("i,i,i", (2,), (2,), (2,), optimize="greedy")
    team.http.get("/v1/tensors?token=first-secret", headers={"x-request-id": "last"})
    until(lambda: "last" in team.log_path.read_text())
    assert "secret" not in team.log_path.read_text()
    assert "EINFOLD_TOKENS" not in team.workers()[-1].environ()
    assert "secret" not in repr(team.connect("first-secret"))


@pytest.mark.parametrize(
    "host", ["evil.example", "localhost.evil.example:8000", "10.0.0.1", "[", ""]
)
def test_without_tokens_a_foreign_host_is_refused(server, host):
    problem(server.http.post("/v1/einsum", json=PRODUCT, headers={"host": host}), 403)


@pytest.mark.parametrize("host", ["localhost:9", "LOCALHOST", "127.0.0.1", "[::1]:8000"])
def test_any_name_for_loopback_will_do_as_through_a_tunnel(server, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert server.http.get("/v1/tensors", headers=headers).is_success


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://127.0.0.1:1"])
def test_without_tokens_a_page_from_elsewhere_is_refused(server, origin):
    problem(server.http.post("/v1/einsum", json=PRODUCT, headers={"origin": origin}), 403)


@pytest.mark.parametrize(
    "media_type", ["text/plain", "text/plain; application/json", "multipart/form-data", None]
)
def test_a_body_that_a_page_could_send_unasked_is_refused(server, media_type):
    headers = {"content-type": media_type} if media_type else {}
    for path in ("/v1/einsum", "/v1/plan", "/v1/jobs"):
        problem(server.http.post(path, content=json.dumps(PRODUCT), headers=headers), 415)
