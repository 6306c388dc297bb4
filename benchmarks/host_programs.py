"""Whole programs in other libraries. Each is set up by a function that returns the part to time.

That part returns a number, on which runs with and without einfold must agree.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import einfold

Run = Callable[[], complex]

_WATER = "O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587"
_ETHANOL = """C 1.188 -0.383 0; C 0 0.553 0; O -1.187 -0.247 0; H -1.924 0.385 0; H 2.099 0.231 0;
    H 1.118 -1.009 0.887; H 1.118 -1.009 -0.887; H -0.023 1.181 0.885; H -0.023 1.181 -0.885"""


class Program(NamedTuple):
    title: str
    host: str | None
    """The module of `einfold.integrations` that puts einfold under it, if one is needed."""
    set_up: Callable[[bool], Run]
    """Told whether einfold is installed."""
    warm_up: Callable[[bool], Run]
    """A small instance, which takes the imports and the host's own compiling out of the timing."""
    tolerance: float = 1e-7


def ccsd(atoms: str, basis: str, _: bool) -> Run:
    from pyscf import cc, gto, scf

    field = scf.RHF(gto.M(atom=atoms, basis=basis, verbose=0)).run()
    return lambda: cc.CCSD(field).run().e_corr


def dmrg(sites: int, bonds: list[int], _: bool) -> Run:
    import quimb.tensor as qtn

    def run() -> complex:
        start = qtn.MPS_rand_state(sites, 8, seed=0)
        solver = qtn.DMRG2(qtn.MPO_ham_heis(sites), bond_dims=bonds, cutoffs=1e-14, p0=start)
        solver.solve(tol=0, max_sweeps=len(bonds) + 2)
        return solver.energy

    return run


def tebd(sites: int, most_bond: int, steps: int, has_einfold: bool) -> Run:
    """A quench of a spin chain in plain NumPy. Bonds grow and are cut back at every gate."""
    einsum = einfold.einsum if has_einfold else partial(np.einsum, optimize=True)
    spins = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]) / 2
    energies, states = np.linalg.eigh(sum(np.kron(spin, spin) for spin in spins))
    gate = (states * np.exp(-0.1j * energies) @ states.conj().T).reshape(2, 2, 2, 2)

    def run() -> complex:
        chain = [np.eye(2, dtype=complex)[n % 2].reshape(1, 2, 1) for n in range(sites)]
        weights = [np.ones(1)] * sites  # The singular values to the left of each site.
        for step in range(2 * steps):
            for n in range(step % 2, sites - 1, 2):
                pair = einsum("aib,bjc,klij->aklc", chain[n], chain[n + 1], gate)
                weighted = einsum("a,aklc->aklc", weights[n], pair).reshape(2 * len(pair), -1)
                _, values, right = np.linalg.svd(weighted, full_matrices=False)
                bond = min(np.count_nonzero(values > 1e-7), most_bond)
                chain[n + 1] = right[:bond].reshape(bond, 2, -1)
                chain[n] = einsum("aklc,blc->akb", pair, chain[n + 1].conj())
                weights[n + 1] = values[:bond]
        middle, squares = chain[sites // 2], weights[sites // 2] ** 2
        return einsum("a,aib,ij,ajb->", squares, middle.conj(), spins[2], middle)

    return run


def amplitude(side: int, depth: int, order: Any, has_einfold: bool) -> Run:
    """With no `order`, quimb's default search meets einfold's."""
    import quimb.tensor as qtn

    optimize = order or (einfold.Optimizer() if has_einfold else "auto-hq")

    def run() -> complex:
        circuit, rng = qtn.Circuit(side * side), random.Random(0)
        for layer in range(depth):
            for qubit in range(side * side):
                circuit.apply_gate(rng.choice(["X_1_2", "Y_1_2", "HZ_1_2"]), qubit)
            for pair in _couplers(side, "ABCDCDAB"[layer % 8]):
                circuit.apply_gate("FSIM", 1.5, 0.5, *pair)
        return circuit.amplitude("0" * side * side, optimize=optimize)

    return run


def _couplers(side: int, pattern: str) -> list[tuple[int, int]]:
    """Every other neighbour of a grid: across for A and B, and down for C and D."""
    down, across = (0, 1) if pattern in "AB" else (1, 0)
    return [
        (row * side + column, (row + down) * side + column + across)
        for row in range(side - down)
        for column in range(side - across)
        if (row + column) % 2 == (pattern in "BD")
    ]


def cp(shape: tuple[int, ...], rank: int, _: bool) -> Run:
    from tensorly.decomposition import parafac

    tensor = np.random.default_rng(0).random(shape)
    settings = {"n_iter_max": 50, "tol": 0, "init": "random", "random_state": 0}
    return lambda: parafac(tensor, rank, return_errors=True, **settings)[1][-1]


_SMALL_CCSD, _SMALL_DMRG = partial(ccsd, _WATER, "6-31g"), partial(dmrg, 10, [16])
_SMALL_CIRCUIT, _SMALL_CP = partial(amplitude, 3, 10, "greedy"), partial(cp, (20, 20, 20), 4)
PROGRAMS = {
    "ccsd": Program(
        "CCSD, ethanol in cc-pVDZ", "pyscf", partial(ccsd, _ETHANOL, "cc-pvdz"), _SMALL_CCSD
    ),
    "ccsd-small": Program(
        "CCSD, water in cc-pVDZ", "pyscf", partial(ccsd, _WATER, "cc-pvdz"), _SMALL_CCSD
    ),
    "dmrg": Program(
        "DMRG, 48 spins, bonds to 256", "quimb", partial(dmrg, 48, [32, 64, 128, 256]), _SMALL_DMRG
    ),
    "dmrg-small": Program(
        "DMRG, 48 spins, bonds to 32", "quimb", partial(dmrg, 48, [8, 16, 32]), _SMALL_DMRG
    ),
    "tebd": Program(
        "TEBD in NumPy, 32 spins, bonds growing to 32",
        None,
        partial(tebd, 32, 32, 30),
        partial(tebd, 4, 4, 2),
        tolerance=1e-5,
    ),
    "circuit": Program(
        "Amplitude, 25 qubits, depth 12, each with its own order search",
        "quimb",
        partial(amplitude, 5, 12, None),
        _SMALL_CIRCUIT,
    ),
    "circuit-same-order": Program(
        "Amplitude, 25 qubits, depth 10, both in the greedy order",
        "quimb",
        partial(amplitude, 5, 10, "greedy"),
        _SMALL_CIRCUIT,
    ),
    "cp": Program("CP, 200×200×200, rank 32", "tensorly", partial(cp, (200,) * 3, 32), _SMALL_CP),
    "cp-small": Program("CP, 30×30×30, rank 5", "tensorly", partial(cp, (30,) * 3, 5), _SMALL_CP),
}
