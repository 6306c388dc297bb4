import os
import subprocess
import sys

# Compiling quimb's own numba functions would take far longer than running them as Python.
SCRIPT = """
import logging, jax, numpy as np, quimb as qu, quimb.tensor as qtn, einfold

events, handler = [], logging.Handler()
handler.emit = lambda record: events.append(record.event)
logging.getLogger("einfold").addHandler(handler)
logging.getLogger("einfold").setLevel(logging.DEBUG)

def uses_einfold(call):
    einfold.release_memory()
    events.clear()
    call()
    return "parsed" in events

einfold.integrations.quimb.install()

hamiltonian = qtn.MPO_ham_heis(8)
solver = qtn.DMRG2(hamiltonian, bond_dims=[16], cutoffs=1e-12, p0=qtn.MPS_neel_state(8))
solver.opts["local_eig_ham_dense"] = False
assert uses_einfold(lambda: solver.solve(tol=1e-9))
np.testing.assert_allclose(solver.energy, np.linalg.eigvalsh(hamiltonian.to_dense())[0])

circuit = qtn.circ_ansatz_1D_brickwork(6, 4, seed=0)
for steps in ("ADCRS", "R"):
    got = circuit.amplitude("010011", optimize=einfold.Optimizer(), simplify_sequence=steps)
    arguments = [x for t in circuit.psi for x in (t.data, t.inds)]
    state = einfold.einsum(*arguments, [f"k{n}" for n in range(6)], backend="numpy")
    np.testing.assert_allclose(got, state[0, 1, 0, 0, 1, 1])

def ring(a):
    return qtn.Tensor(a, "ij") & qtn.Tensor(a, "jk") & qtn.Tensor(a, "ki")

a = np.arange(9.0).reshape(3, 3)
operator = (qtn.Tensor(a, "ij") & qtn.Tensor(a, "jk")).aslinearoperator("i", "k")
assert uses_einfold(lambda: np.testing.assert_allclose(operator @ a[0], a @ a @ a[0]))
assert uses_einfold(ring(a).contract)

def gradient():
    np.testing.assert_allclose(jax.grad(lambda x: ring(x).contract())(a), 3 * (a @ a).T)

assert not uses_einfold(gradient)
einfold.integrations.quimb.uninstall()
assert not uses_einfold(lambda: (ring(a).contract(), operator @ a[0]))
"""


def test_plain_arrays_run_on_einfold_and_others_do_not():
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
