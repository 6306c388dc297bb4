import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.serving import client, server, until

__all__ = ["client", "server"]

ROOT = Path(__file__).parents[1]


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / f"examples/{name}.py")))


def test_gradient_descent_recovers_a_cp_decomposition(capsys):
    example("fit_cp").main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


def test_per_sample_gradients_of_attention_take_one_request(server, client):
    script, before = example("per_sample_gradients"), server.metric("requests_total", method="POST")
    gradients = script.main(server.url)
    assert until(lambda: server.metric("requests_total", method="POST") - before) == 1
    weights, inputs, targets = script.draw()
    for name, gradient in gradients.items():
        step = 1e-6 * np.random.default_rng(0).normal(size=weights[name].shape)
        for x, target, own in zip(inputs, targets, gradient, strict=True):
            ahead, behind = (
                script.loss(weights | {name: weights[name] + s}, x, target) for s in (step, -step)
            )
            assert_allclose(np.vdot(own, step), (ahead - behind) / 2, 1e-5)


def test_a_circuits_amplitude_is_found_in_a_tenth_of_the_memory(capsys):
    """The example itself compares it with a state vector's."""
    whole, sliced = example("circuit_amplitude").main(4, 4, 12, "128KiB")
    assert sliced.peak_bytes <= 2**17 < whole.peak_bytes / 10
    assert f"{sliced.slice_count:,}/{sliced.slice_count:,}" in capsys.readouterr().err


def test_a_small_sycamore_circuit_has_the_amplitude_of_its_state_vector(tmp_path):
    """It runs in a process of its own, because cotengra's search forks and leaves a pool behind."""
    gates, bits = example("sycamore").circuit(rows=4, columns=5, depth=8)
    want = example("circuit_amplitude").by_state_vector(gates, bits)
    options = ["--rows=4", "--columns=5", "--depth=8", "--max-size=16", "--search-seconds=0.2"]
    command = [sys.executable, "-m", "examples.sycamore", *options, f"--saved={tmp_path}"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    got = [complex(each) for each in re.findall(r"amplitude (\S+)", printed)]
    assert_allclose(got, [want, want], rtol=1e-3)


def test_coupled_cluster_gives_pyscfs_energy():
    pytest.importorskip("pyscf")
    energies = example("coupled_cluster").main("sto-3g")
    assert_allclose(list(energies.values()), energies["PySCF"], atol=1e-8, rtol=0)
