"""Compiling in the background, and the kernels on disk."""

import logging
import subprocess
import sys

import numpy as np
import pytest

import einfold
from tests.executor.cuda.emulator import finish_compiling
from tests.executor.cuda.networks import chain
from tests.oracle import assert_same, random_array

pytestmark = pytest.mark.gpu


def test_a_network_gives_its_answer_before_and_after_it_is_specialised(cupy, caplog):
    rng = np.random.default_rng(0)
    equation, _ = chain(rng, 9)
    matrices = [random_array(rng, (70 + at, 71 + at)) for at in range(9)]
    held, want = list(map(cupy.asarray, matrices)), np.linalg.multi_dot(matrices)
    with caplog.at_level(logging.DEBUG, "einfold"):
        for calls in (300, 4):
            for result in [einfold.einsum(equation, *held) for _ in range(calls)]:
                assert_same(result.get(), want)
            finish_compiling()
    assert "specialised" in [record.event for record in caplog.records]


def test_a_process_may_fork_and_exit_while_it_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    script = """if True:
        import os, sys, threading, einfold
        assert einfold.einsum("i,i", [2j, 3], [4j, 5], backend="cuda") == 7
        assert threading.active_count() > 1
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        einfold.release_memory()
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_second_process_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    call = "import einfold; assert einfold.einsum('i,i', [2., 3], [4., 5], backend='cuda') == 23"
    for start in ("", "import einfold.executor.cuda.compiler as c; del c.compile_source; "):
        subprocess.run([sys.executable, "-c", start + call], check=True)
