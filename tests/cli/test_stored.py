from pathlib import Path

import h5py
import numpy as np
import pytest

zarr = pytest.importorskip("zarr")

A, B = np.arange(12_000.0).reshape(300, 40), np.arange(4000).reshape(40, 100)


@pytest.fixture
def files(command):
    with h5py.File("data.h5", "w") as file:
        file["group/a"], file["b"], file["notes"] = A, B, "text"
    zarr.create_array("b.zarr", data=B, chunks=(7, 30))
    zarr.open_group("all.zarr").create_array("deep/a", data=A)


@pytest.mark.parametrize(
    ("operands", "output", "name"),
    [
        (["data.h5:group/a", "data.h5:/b"], "new.h5", "result"),
        (["all.zarr:deep/a", "b.zarr"], "data.h5:more/c", "more/c"),
        (["data.h5:/group/a", "b.zarr/"], "data.h5:group/a", "group/a"),
    ],
)
def test_datasets_go_in_and_come_out(command, files, operands, output, name):
    flags = "-o", output, "--memory-limit", "64KiB", "--dtype", "f8"
    assert command("run", "ij,jk->ik", *operands, *flags) == (0, "", "")
    with h5py.File(output.split(":")[0]) as file:
        assert np.array_equal(file[name], A @ B)
    with h5py.File("data.h5") as file:
        assert np.array_equal(file["b"], B)


def test_a_plan_takes_datasets(command, files):
    assert "1,200,000 multiply-adds" in command("plan", "ij,jk", "all.zarr", "data.h5:b").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["data.h5"], "it holds 'b', 'group/a'; pick one"),
        (["data.h5:notes"], "holds no numbers"),
        (["data.h5:b", "-o", "data.h5:group"], "is a group"),
        (["data.h5:b", "-o", "data.h5:b/c"], "cannot write"),
        (["data.h5:group/a", "-o", "data.h5:b", "--dtype", "i1"], "int8"),
        (["data.h5:group/a", "-o", "new.h5", "--memory-limit", "1"], "least"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(command, files, words, cause):
    status, _, message = command("run", "ij->i", *words)
    assert status and cause in message and not Path("new.h5").exists()
    with h5py.File("data.h5") as file:
        assert np.array_equal(file["b"], B) and np.array_equal(file["group/a"], A)
