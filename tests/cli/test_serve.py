import os
import socket
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml

import einfold
from einfold.server.database import Database
from einfold.server.settings import Settings, read_settings
from tests.serving import SERVE, environment


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in Settings.model_fields:
        monkeypatch.delenv(f"EINFOLD_{name.upper()}", raising=False)


def test_a_mistake_is_one_line_and_a_failure(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = subprocess.run(
            SERVE, env=environment(port=port, data_dir=tmp_path), capture_output=True, text=True
        )
    assert run.returncode == 1
    assert run.stderr.startswith(f"einfold: cannot listen on 127.0.0.1 port {port}: ")
    assert run.stderr.count("\n") == 1


def test_flags_come_before_variables_and_sizes_take_units(monkeypatch):
    monkeypatch.setenv("EINFOLD_PORT", "1")
    monkeypatch.setenv("EINFOLD_MAX_MEMORY_BYTES", "2GiB")
    settings = read_settings(port=2)
    assert (settings.host, settings.port, settings.max_memory_bytes) == ("127.0.0.1", 2, 2**31)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "box.example"])
def test_listening_beyond_loopback_needs_tokens_or_consent(host):
    with pytest.raises(einfold.OptionError, match="EINFOLD_TOKENS"):
        read_settings(host=host)
    assert read_settings(host=host, tokens="ada:secret").host == host
    assert read_settings(host=host, allow_anonymous=True).host == host


@pytest.mark.parametrize("tokens", ["", "hunter2", "ada:", ":hunter2", "a:hunter2,b:hunter2"])
def test_malformed_tokens_stop_the_server_and_are_not_repeated(monkeypatch, tokens):
    monkeypatch.setenv("EINFOLD_TOKENS", tokens)
    with pytest.raises(einfold.OptionError, match="EINFOLD_TOKENS") as caught:
        read_settings()
    assert "hunter2" not in str(caught.value)


def test_a_data_directory_is_private_and_has_one_server_of_a_version_that_knows_it(tmp_path):
    data = tmp_path / "data"
    with closing(Database(data)), pytest.raises(einfold.StorageError, match="another server"):
        Database(data)
    assert os.stat(data).st_mode & 0o077 == 0
    with closing(sqlite3.connect(data / "einfold.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(einfold.StorageError, match="version 99"):
        Database(data)


def test_the_address_that_kubernetes_gives_a_service_is_not_taken_for_the_port(monkeypatch):
    monkeypatch.setenv("EINFOLD_PORT", "tcp://10.0.0.7:80")
    assert (read_settings().port, read_settings(port=2).port) == (8000, 2)
    monkeypatch.setenv("EINFOLD_PORT", "eighty")
    with pytest.raises(einfold.OptionError, match="EINFOLD_PORT"):
        read_settings()


def test_compose_passes_on_every_setting_that_a_container_can_use():
    compose = yaml.safe_load((Path(__file__).parents[2] / "docker/compose.yaml").read_text())
    fixed = {"host", "port", "data_dir", "allow_anonymous", "allowed_hosts"}
    names = {f"EINFOLD_{name.upper()}" for name in Settings.model_fields.keys() - fixed}
    for service in compose["services"].values():
        assert names <= service["environment"].keys()
