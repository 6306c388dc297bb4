"""The data directory: what start-up keeps, what it refuses, and what is found damaged."""

import asyncio
import fcntl
import json
import os
import shutil
import sqlite3
import tarfile
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

import einfold
from einfold.server import disk
from einfold.server.database import Database
from einfold.server.service import Service
from einfold.server.settings import Settings
from tests.oracle import assert_same
from tests.server.write_old_data import MATRIX, archive_of
from tests.serving import Server, problem, until


def start_and_stop(data):
    """What a server does with its directory as it starts. Returns the tensors' names."""

    async def run():
        service = Service(Settings(data_dir=data, backend="numpy"))
        service.database.close()
        return sorted(service.tensors.of("anonymous") | service.tensors.of("ada"))

    return asyncio.run(run())


def contents(data):
    return {path.name: path.read_bytes() for path in (data / "files").iterdir()}


def change_database(data, statement, *values):
    with closing(sqlite3.connect(data / "einfold.sqlite")) as connection, connection:
        return connection.execute(statement, values).fetchall()


def flip_last_byte(path):
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        (last,) = file.read()
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))


@pytest.fixture(scope="module")
def killed_once(tmp_path_factory):
    """`old` is in the database's own file. `new`, and the deletion of `gone`, are in its log."""
    with Server(tmp_path_factory.mktemp("killed"), backend="numpy") as server:
        server.client.put("old", MATRIX)
        server.client.put("gone", MATRIX)
        change_database(server.data, "PRAGMA wal_checkpoint(TRUNCATE)")
        server.client.put("new", -MATRIX)
        before = contents(server.data)
        server.client.delete("gone")
    for name, content in before.items():  # As if it was killed before it could remove the file.
        (server.data / "files" / name).write_bytes(content)
    return server.data


@pytest.fixture
def killed(killed_once, tmp_path):
    return shutil.copytree(killed_once, tmp_path / "data")


def unpacked(version, directory):
    with tarfile.open(archive_of(version)) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(directory)
    return directory / "data"


@pytest.fixture
def version_1(tmp_path):
    return unpacked(1, tmp_path)


@pytest.mark.parametrize(
    ("lost", "emptied", "count"),
    [(["", "-wal"], [], 3), ([""], [], 3), ([], [""], 3), (["-wal"], [], 1), ([], ["-wal"], 1)],
)
def test_a_lost_database_stops_the_start_and_costs_no_file(killed, lost, emptied, count):
    for suffix in lost:
        (killed / f"einfold.sqlite{suffix}").unlink()
    for suffix in emptied:
        (killed / f"einfold.sqlite{suffix}").write_bytes(b"")
    before = contents(killed)
    for _ in range(2):
        with pytest.raises(einfold.StorageError, match=f"no record of {count} .*unrecorded.txt"):
            start_and_stop(killed)
        assert contents(killed) == before
    for line in (killed / "unrecorded.txt").read_text().splitlines():
        assert abs(safetensors.numpy.load_file(line)["tensor"]).tolist() == MATRIX.tolist()
        shutil.move(line, killed.parent)
    assert start_and_stop(killed) == (["gone", "old"] if count == 1 else [])


def test_the_log_outlives_a_start_without_the_database(killed):
    (killed / "einfold.sqlite").rename(killed / "elsewhere")
    with pytest.raises(einfold.StorageError):
        start_and_stop(killed)
    (killed / "elsewhere").rename(killed / "einfold.sqlite")
    assert start_and_stop(killed) == ["new", "old"]


def test_a_start_finishes_deletions_and_renamings_and_drops_unfinished_files(killed):
    kept = {name for (name,) in change_database(killed, "SELECT file FROM tensors")}
    renamed = killed / "files" / min(kept)
    renamed.rename(renamed.with_suffix(".partial"))
    (killed / "files" / f"{'0' * 32}.partial").write_bytes(b"half")
    assert start_and_stop(killed) == ["new", "old"]
    assert set(contents(killed)) == kept


@pytest.mark.parametrize("page", [0, 1, 2, 3, "row"])
def test_a_damaged_database_is_one_line_that_says_what_to_do(killed, page):
    change_database(killed, "UPDATE tensors SET form = '{' WHERE ?", page == "row")
    if page != "row":
        with (killed / "einfold.sqlite").open("r+b") as file:
            file.seek(4096 * page)
            file.write(b"\xff" * 4096)
    before = contents(killed)
    with pytest.raises(einfold.StorageError, match=r"^[^\n]* is damaged [^\n]*backup[^\n]*$"):
        start_and_stop(killed)
    assert contents(killed) == before


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_directory_opens_whole_and_becomes_private(version, tmp_path, start_server):
    data = unpacked(version, tmp_path)
    ids = json.loads((tmp_path / "jobs.json").read_text())
    server = start_server(tokens="ada:a,bo:b", job_expiry_seconds=1e10)
    ada, bo = server.connect("a"), server.connect("b")
    gram = MATRIX @ MATRIX.T
    tensors = {"gram": gram, "later": np.array(0), "matrix": MATRIX, "phases": [1j, 2 - 1j]}
    assert [handle.name for handle in ada.tensors()] == list(tensors)
    for name, array in tensors.items():
        assert_same(ada.get(name), np.asarray(array))
    assert_same(bo.get("matrix"), np.array([True, False]))
    assert ada.job(ids.pop("cancelled")).progress().state == "cancelled"
    with pytest.raises(einfold.IndexingError, match="index 9"):
        ada.job(ids.pop("failed")).result()
    results = {name: ada.job(job).result() for name, job in ids.items()}
    since_version_2 = {
        "factors": 0.5j * (-3j + 8),
        "split": MATRIX.T,
        "sliced program": 8**4,
    }
    np.testing.assert_equal(
        results,
        {
            "done": MATRIX.sum(1),
            "done program": {"sum": 15, "twice": 2 * MATRIX},
            "running": MATRIX.T @ MATRIX,
            "replaced operand": 3 * 5 + 4 * 6,
            "interleaved": gram,
            "window": [3 + 3 + 4, 3 + 4 + 5, 4 + 5 + 5],
            "semiring": (MATRIX[:, None] + MATRIX).max(2),
            "sliced": 8**3,
            "queued program": 2 * gram @ MATRIX,
            **(since_version_2 if version > 1 else {}),
        },
    )
    assert results["interleaved"].dtype == complex and results["semiring"].flags.f_contiguous
    assert ada.job(ids["running"]).progress().attempts == 2
    assert ada.job(ids["sliced"]).progress().slice_count > 1
    assert len(list(data.glob("unclaimed/*"))) == (version == 1)
    ada.put("new", 1)
    assert [path for path in data.rglob("*") if path.stat().st_mode & 0o077] == []
    server.kill()
    assert start_and_stop(data) == ["gram", "later", "matrix", "new", "phases"]


def test_a_directory_of_version_1_that_lost_its_log_is_left_as_it_is(version_1):
    (version_1 / "einfold.sqlite-wal").unlink()
    before = contents(version_1)
    with pytest.raises(einfold.StorageError, match="no record of"):
        start_and_stop(version_1)
    assert contents(version_1) == before


def test_version_1_without_a_log_may_lack_only_files_that_are_cut_short(version_1, caplog):
    row = change_database(version_1, "SELECT * FROM tensors WHERE name = 'gram'")[0]
    change_database(version_1, "DELETE FROM tensors WHERE name = 'gram'")
    with pytest.raises(einfold.StorageError, match="no record of 1 "):
        start_and_stop(version_1)
    change_database(version_1, "INSERT INTO tensors VALUES (?, ?, ?, ?, ?)", *row)
    path = version_1 / "files" / row[2]
    away = path.rename(version_1.parent / "away")  # It is restored only after the upgrade.
    assert "gram" in start_and_stop(version_1)
    assert [line.fields["file"] for line in caplog.records if "missing" in line.msg] == [str(path)]
    away.rename(path)
    assert "gram" in start_and_stop(version_1)


def test_damage_to_any_stored_file_is_an_error_in_every_use(killed, start_server):
    other_form = json.dumps({"shape": [3, 2], "dtype": "float64"})
    change_database(killed, "UPDATE tensors SET form = ? WHERE name = 'old'", other_form)
    server = start_server(backend="numpy")
    client = server.client

    for name, array in [("small", MATRIX), ("large", np.ones((5, 2**20)))]:
        before = set(server.files())
        client.put(name, array)
        flip_last_byte(*set(server.files()) - before)
    handles = {handle.name: handle for handle in client.tensors()}
    for name, cause in [("small", "checksum"), ("large", "checksum"), ("old", "shape or dtype")]:
        for use in (
            client.get,
            lambda x: client.einsum("ij->", x),
            lambda x: client.run(lambda y: y + 1, x),
            lambda x: client.submit("ij->", x).result(),
        ):
            with pytest.raises(einfold.StorageError, match=f"damaged.*{cause}"):
                use(handles[name])
        problem(server.http.get(f"/v1/tensors/{name}", headers={"accept": "application/json"}), 507)
    assert client.einsum("ij->", client.put("small", MATRIX)) == 15

    job = client.submit("ij->", handles["new"])
    assert job.result() == -15
    (worker,) = server.workers()
    worker.suspend()
    queued = client.submit("i->", [77.0])
    for path in server.files():
        if path.read_bytes().endswith((np.float64(-15).tobytes(), np.float64(77).tobytes())):
            flip_last_byte(path)
    worker.resume()
    for each in (job, queued):
        with pytest.raises(einfold.StorageError, match="checksum"):
            each.result()

    assert server.http.get("/readyz").is_success
    (killed / "einfold.sqlite").unlink()
    assert "database" in problem(server.http.get("/readyz"), 503)["detail"]
    with pytest.raises(einfold.StorageError, match="database"):
        client.put("unsaved", 1)
    until(lambda: not list(killed.glob("files/*.partial")))


def test_on_macos_files_and_the_database_are_flushed_from_the_drive(monkeypatch, tmp_path):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, how: flushed.append((os.fstat(file), how)))
    disk.append(tmp_path / "file", [b"data"], True)
    assert flushed == [((tmp_path / "file").stat(), 51), (tmp_path.stat(), 51)]
    with closing(Database(tmp_path / "data")) as database:
        assert list(database.read("PRAGMA fullfsync")) == [(1,)]
