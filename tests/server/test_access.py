import json
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest

import einfold
from einfold.server.run import require_usable_certificate
from einfold.server.settings import Settings
from tests.serving import (
    PRODUCT,
    Server,
    endless_request,
    problem,
    slow_product,
    until,
)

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
    for path in ("/inspect", "/inspect/inspector.js", "/docs", "/docs/static/swagger-ui.css"):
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


def test_a_shared_tensor_is_read_by_all_and_changed_only_by_its_owner(team):
    ada, bo = team.connect("first-secret"), team.connect("second:secret")
    name, own = "lab/v?x=1&y", bo.put("lab/v?x=1&y", [10, 20])
    theirs = ada.put(name, [1, 2], shared=True)
    assert bo.tensor(name, owner="ada") == theirs
    assert (bo.tensor(name), bo.tensors(shared=True), theirs.owner) == (own, [theirs], "ada")
    assert bo.get(theirs).tolist() == [1, 2]
    assert bo.einsum("i,i", theirs, own) == bo.run(lambda x: x @ theirs, own) == 50
    assert bo.submit("i,i", theirs, own, backend="numpy").result() == 50
    for change in (
        lambda: bo.delete(theirs),
        lambda: bo.put(theirs, [0, 0]),
        lambda: bo.einsum_into(theirs, "i", own),
        lambda: bo.submit(abs, own, into=theirs),
    ):
        with pytest.raises(einfold.AccessError, match="only 'ada'"):
            change()
    ada.einsum_into(name, "i,i->i", theirs, theirs)
    assert (bo.get(theirs).tolist(), bo.get(own).tolist()) == ([1, 4], [10, 20])

    def refusals():
        for use in (bo.tensor, bo.get, bo.delete, lambda x: bo.einsum("i", x)):
            with pytest.raises(einfold.NotFoundError) as caught:
                use(theirs)
            yield str(caught.value)

    ada.put(name, [3, 4])
    while_private = list(refusals())
    assert bo.tensors(shared=True) == []
    ada.delete(name)
    assert list(refusals()) == while_private


def test_one_owners_long_requests_do_not_hold_up_anothers(team, monkeypatch):
    monkeypatch.setitem(team.http.headers, "authorization", "Bearer third-secret")  # For metrics.
    body = endless_request()
    with ExitStack() as ada:
        for _ in range(6):
            request = team.partial_request("POST", "/v1/einsum", body, len(body), "first-secret")
            ada.enter_context(request)
        until(lambda: (team.metric("running"), team.metric("waiting")) == (4, 2))
        matrix = np.ones((300, 300))
        assert (team.connect("second:secret").einsum("ij,jk", matrix, matrix) == 300).all()
        assert team.metric("running") == 4
    until(lambda: team.metric("running") + team.metric("memory_bytes") == 0)


def test_the_client_takes_its_token_from_the_environment(team, monkeypatch):
    monkeypatch.setenv("EINFOLD_TOKEN", "second:secret\n")
    assert team.connect().capabilities()["owner"] == "bo"
    assert team.connect("first-secret").capabilities()["owner"] == "ada"
    gateway = einfold.Client(team.url.replace("//", "//user:password@"))
    with gateway, pytest.raises(einfold.AccessError, match="needs a token"):
        gateway.tensors()


def test_it_serves_tls_from_a_certificate_and_its_key(start_server, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = "-subj", "/CN=einfold", "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-nodes", "-out", certificate, "-keyout", key
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ed25519", *subject, *files], check=True)
    for wrong, cause in [(certificate, "belong together"), (tmp_path / "absent", "No such file")]:
        with pytest.raises(einfold.OptionError, match=cause):
            require_usable_certificate(Settings(tls_certificate=certificate, tls_key=wrong))
    server = start_server(tls_certificate=certificate, tls_key=key)
    assert server.url.startswith("https://")
    with pytest.raises(einfold.NetworkError, match="CERTIFICATE_VERIFY_FAILED"):
        server.connect(retries=0).tensors()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    large = np.arange(2**20)
    assert (server.connect().einsum("i", large) == large).all()
