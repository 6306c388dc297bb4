import os

import numpy as np
import pytest

from einfold.executor.cuda import disk


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_code_is_found_by_its_key_unless_its_file_is_damaged():
    path = disk.path_for("a kernel")
    disk.write(path, b"code")
    assert disk.read(path) == b"code"
    assert disk.read(disk.path_for("another")) is None
    path.write_bytes(path.read_bytes()[:-1])
    assert disk.read(path) is None


def test_the_files_that_were_used_longest_ago_make_room():
    code = np.random.default_rng(0).bytes(disk._BYTES_PER_FOLDER * 2 // 5)
    first, second, third = map(disk.path_for("").with_name, "abc")
    for age, path in enumerate((first, second)):
        disk.write(path, code)
        os.utime(path, (age, age))
    disk.read(first)
    disk.write(third, code)
    assert sorted(first.parent.iterdir()) == [first, third]


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.touch()
    disk.write(disk.path_for("a kernel"), b"code")
    assert disk.read(disk.path_for("a kernel")) is None
