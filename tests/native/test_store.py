"""How machine code is kept on disk, and under which key."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import einfold
from einfold.native import store

PATH = """
from einfold.native.store import ObjectFile
print(ObjectFile("einfold.executor.cpu.runtime.build")._path().name)
print(ObjectFile("einfold.executor.cpu.kernels.build", ("avx2", "int8", "log"))._path().name)
print(ObjectFile("einfold.native.compiler.build", ("einfold.executor.cpu.planning",))._path().name)
"""


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(Path(einfold.__file__).parent, folder / "einfold")
    (folder / "einfold/planner/windows/__pycache__").mkdir(parents=True, exist_ok=True)  # Stale.
    return folder


def names(folder):
    done = subprocess.run([sys.executable, "-c", PATH], cwd=folder, capture_output=True, check=True)
    return done.stdout.split()


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("executor/cpu/runtime/pool.py", [True, False, False]),
        ("planner/cpu/blocking.py", [False, False, True]),
        ("planner/cpu/nest.py", [True, True, True]),
        ("server/routes.py", [False, False, False]),
    ],
)
def test_it_changes_with_any_source_that_could_be_compiled_in(copy, source, changed):
    before = names(copy)
    with (copy / "einfold" / source).open("a") as file:
        file.write("ADDED = 1\n")
    assert [old != new for old, new in zip(before, names(copy), strict=True)] == changed


def test_a_full_disk_costs_nothing_but_the_cache(tmp_path):
    code = """
import resource
from einfold.native.store import ObjectFile
resource.setrlimit(resource.RLIMIT_FSIZE, (6, 6))
print(ObjectFile("tests.native.builder", ("first",)).wait())
"""
    environment = {**os.environ, "EINFOLD_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-B", "-c", code]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "b'first'"
    assert [path.suffix for path in (tmp_path / "cpu").iterdir()] == [".lock"]


def test_the_files_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_MOST_BYTES", 4 * store._BLOCK_BYTES)
    first, second, third = (store.ObjectFile("tests.native.builder", (name,)) for name in "abc")
    for file in (first, second):
        file.wait()
    for path in (tmp_path / "cpu").iterdir():
        os.utime(path, (1, 1) if path.suffix == ".lock" else (0, 0))
    first.stored()
    third.wait()
    assert [file.stored() for file in (first, second, third)] == [b"a", None, b"c"]
    assert len(list((tmp_path / "cpu").iterdir())) == 4
