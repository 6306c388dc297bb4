import errno
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from einfold.cli import outputs
from tests.oracle import BFLOAT16

A, B = np.arange(72.0).reshape(9, 8), np.arange(56.0).reshape(7, 8).T
READERS = {
    "c.npy": np.load,
    "c.npz": lambda path: dict(np.load(io.BytesIO(Path(path).read_bytes())))["result"],
    "c.safetensors": lambda path: load_file(path)["result"],
}


@pytest.mark.parametrize("output", READERS)
@pytest.mark.parametrize(
    "files",
    [["a.npy", "b.npy"], ["both.npz"], ["named.npz:z", "w.safetensors:b:1"], ["a=1", "w.npz"]],
)
def test_files_of_each_kind_go_in_and_come_out(command, files, output):
    np.savez("both.npz", A, B)
    np.savez_compressed("named.npz", z=A.astype(">i4"), a=B, notes="text")
    np.savez("w.npz", weights=B)
    save_file({"a": A, "b:1": B.astype("f4", "C")}, "w.safetensors", {"format": "np"})
    save_file({"a": A}, "a=1")
    assert command("run", "ij,jk->ik", *files, "-o", output) == (0, "", "")
    assert np.array_equal(READERS[output](output), A @ B)


def test_without_an_output_the_result_is_printed(command):
    assert command("run", "ij,ij", "a.npy", "a.npy") == (0, f"{(A * A).sum()}\n", "")


def test_a_result_is_scaled_and_operands_are_conjugated(command, start_server):
    np.save("z.npy", B * 1j)
    np.save("n.npy", A.astype(int))
    for where in [(), ("--server", start_server().url)]:
        flags = "--alpha", "-0.5", "-o", "c.npy", *where
        assert command("run", "ij,jk", "a.npy", "z.npy", "--conjugate", "1", *flags).status == 0
        assert np.array_equal(np.load("c.npy"), 0.5j * A @ B)
        assert command("run", "ij->ji", "n.npy", *flags).status == 0
        assert np.array_equal(np.load("c.npy"), -0.5 * A.T)
    for flag in ("--alpha", "--conjugate"):
        status, _, err = command("run", "ij->ji", "a.npy", flag, "half")
        assert status and f"{flag[2:]} must" in err


def test_the_output_may_be_an_input(command):
    os.chmod("a.npy", 0o640)
    assert command("run", "ij->ji", "a.npy", "-o", "a.npy", "--dtype", "float32").status == 0
    assert (np.load("a.npy").dtype, os.stat("a.npy").st_mode & 0o777) == (np.float32, 0o640)
    assert np.array_equal(np.load("a.npy"), A.T)


@pytest.mark.parametrize("array", [A * 1j, A.astype(BFLOAT16), A[:0], A[0, 1, ...]])
def test_safetensors_carries_what_the_library_cannot(command, array):
    outputs.write(Path("x.safetensors"), array)
    assert command("run", "...", "x.safetensors", "-o", "y.safetensors").status == 0
    assert Path("y.safetensors").read_bytes() == Path("x.safetensors").read_bytes()


def test_a_tensor_of_an_unknown_dtype_spoils_only_itself(command):
    save_file({"a": A, "q": np.ones(8, "u1")}, "w.safetensors")
    path = Path("w.safetensors")
    path.write_bytes(path.read_bytes().replace(b'"U8"', b'"F4"'))
    assert command("run", "ij->", "w.safetensors:a") == (0, f"{A.sum()}\n", "")
    assert "has dtype 'F4'" in command("run", "i->", "w.safetensors:q").err


def test_progress_counts_slices(command):
    words = "ij,jk,lk->il", "a.npy", "b.npy", "b.npy", "--max-size", "16", "-o", "c.npy"
    status, _, err = command("run", *words, "--progress")
    assert (status, "100%" in err, "slices" in err) == (0, True, True)
    assert np.array_equal(np.load("c.npy"), A @ B @ B.T)


def damage():
    whole = Path("a.npy").read_bytes()
    Path("short.npy").write_bytes(whole[:-1])
    Path("huge.npy").write_bytes(
        whole.replace(b"(9, 8), }" + b" " * 14, b"(9, 800000000000000), }")
    )
    Path("header.npy").write_bytes(whole.replace(b"(9, 8)", b"(9, 8 "))
    Path("empty.npy").touch()
    Path("table.csv").write_text("1,2\n3,4\n")
    np.save("objects.npy", np.array([{}]))
    np.save("half.npy", A.astype(BFLOAT16))
    np.savez("named.npz", x=A, y=B)
    Path("short.npz").write_bytes(Path("named.npz").read_bytes()[:-30])
    Path("bits.npz").write_bytes(Path("named.npz").read_bytes().replace(A[1].tobytes(), bytes(64)))
    save_file({"a": A}, "w.safetensors")
    Path("short.safetensors").write_bytes(Path("w.safetensors").read_bytes()[:-1])
    os.mkdir("folder.npy")
    os.mkfifo("pipe.npy")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.npy"], "cannot read 'missing.npy': No such file"),
        (["folder.npy"], "Is a directory"),
        (["short.npy"], "cut short"),
        (["huge.npy"], "cut short"),
        (["short.safetensors"], "cut short"),
        (["header.npy"], "cannot read 'header.npy'"),
        (["short.npz"], "cannot read 'short.npz'"),
        (["bits.npz:x"], "Bad CRC"),
        (["empty.npy"], "not a .npy, .npz or safetensors file"),
        (["table.csv"], "not a .npy, .npz or safetensors file"),
        (["objects.npy"], "not numbers"),
        (["half.npy"], "cannot hold bfloat16"),
        (["named.npz"], "holds 'x', 'y'; pick one"),
        (["named.npz:z"], "no array named 'z', only 'x', 'y'"),
        (["named.npz:x", "-o", "named.npz"], "would all be lost"),
        (["a.npy", "-o", "pipe.npy"], "not a regular file"),
        (["a.npy", "--dtype", "object"], "cannot hold object"),
        (["9x8"], "takes files"),
        (["b.npy"], "label 'j'"),
        (["a.npy", "-o", "c.txt"], "must end in"),
        (["a.npy", "-o", "folder.npy"], "is a directory"),
        (["a.npy", "-o", "nowhere/c.npy"], "cannot write 'nowhere/c.npy'"),
        (["a.npy", "--dtype", "bfloat16"], "only a .safetensors file"),
        (["a.npy", "--server", "localhost"], "url must be like"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(command, words, cause):
    damage()
    Path("c.npy").write_text("old")
    before = sorted(os.listdir())
    status, out, err = command("run", "ij,jk", "-o", "c.npy", *words, "b.npy")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert (sorted(os.listdir()), Path("c.npy").read_text()) == (before, "old")


@pytest.mark.parametrize("mishap", ["full disk", "SIGINT", "SIGTERM"])
def test_a_write_that_is_cut_off_leaves_the_old_file(command, monkeypatch, mishap):
    def write_half(file, array):
        file.write(b"half")
        if mishap == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        signal.raise_signal(getattr(signal, mishap))

    monkeypatch.setitem(outputs._WRITERS, ".npy", write_half)
    assert command("run", "ij,jk", "a.npy", "b.npy", "-o", "a.npy").status
    assert sorted(os.listdir()) == ["a.npy", "b.npy"]
    assert np.array_equal(np.load("a.npy"), A)


def test_the_examples_on_the_page_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text("utf-8")
    script = "\n".join(block.partition("```")[0] for block in page.split("```sh\n")[1:])
    names = f'python() {{ "{sys.executable}" "$@"; }}; einfold() {{ python -m einfold.cli "$@"; }}'
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(
        ["sh", "-ec", f"{names}\n{script}"], cwd=tmp_path, env=os.environ | root, check=True
    )
    assert np.load(tmp_path / "c.npy").shape == (9, 7)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (300, "int8"),
        (-129, "int8"),
        (np.uint64(2**63), "int64"),
        (np.uint16(256), "uint8"),
        (70_000, "float16"),
        (1e39, "float32"),
        (1e39, "bfloat16"),
        (1e39j, "complex64"),
    ],
)
def test_a_value_past_the_range_of_the_dtype_is_refused(command, value, dtype):
    array = np.zeros((600, 600), np.asarray(value).dtype, "F")
    array[-1, -1] = value
    np.save("x.npy", array)
    status, out, err = command("run", "ij->", "x.npy", "--dtype", dtype)
    assert (status, out) == (1, "")
    assert "operand 0 holds" in err and f"{dtype} cannot hold" in err


def test_max_times_refuses_negative_values(command):
    np.savez("x.npz", [-1.0, -2], [-3.0, -4])
    status, out, err = command("run", "i,j->", "x.npz", "--semiring", "max-times")
    assert (status, out, "no negative values" in err) == (1, "", True)


def test_values_within_the_range_of_the_dtype_are_converted(command):
    for values, dtype in [([127, -128], "int8"), ([0.1, -np.inf, np.nan, 1e-60], "float32")]:
        np.save("x.npy", values)
        assert command("run", "i", "x.npy", "--dtype", dtype, "-o", "y.npy").status == 0
        np.testing.assert_array_equal(np.load("y.npy"), np.array(values, dtype), strict=True)
