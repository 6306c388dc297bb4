import os
import subprocess
import sys

# Compiling quimb's own numba functions would take far longer than running them as Python.
SCRIPT = """
import numpy as np, quimb as qu, quimb.tensor as qtn, einfold
from einfold.api import axes

calls = []
axes.einsum = lambda *arguments: calls.append(arguments) or einfold.einsum(*arguments)
einfold.integrations.quimb.install()

hamiltonian = qtn.MPO_ham_heis(8)
solver = qtn.DMRG2(hamiltonian, bond_dims=[16], cutoffs=1e-12, p0=qtn.MPS_neel_state(8))
solver.opts["local_eig_ham_dense"] = False
solver.solve(tol=1e-9)
assert len(calls) > 500
np.testing.assert_allclose(solver.energy, np.linalg.eigvalsh(hamiltonian.to_dense())[0])

circuit = qtn.circ_ansatz_1D_brickwork(6, 4, seed=0)
for steps in ("ADCRS", "R"):
    got = circuit.amplitude("010011", optimize=einfold.Optimizer(), simplify_sequence=steps)
    arguments = [x for t in circuit.psi for x in (t.data, t.inds)]
    state = einfold.einsum(*arguments, [f"k{n}" for n in range(6)], backend="numpy")
    np.testing.assert_allclose(got, state[0, 1, 0, 0, 1, 1])

einfold.integrations.quimb.uninstall()
assert (qtn.get_contract_backend(), qtn.get_tensor_linop_backend()) == (None, None)
"""


def test_dmrg_and_an_amplitude_run_on_einfold():
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
