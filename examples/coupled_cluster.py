"""Water's coupled-cluster doubles energy, from equations that are written term by term in NumPy.

The same function runs as it is, and under `einfold.jit`. PySCF gives the integrals and the answer.
"""

import sys
from functools import partial
from time import perf_counter

import numpy as np
from pyscf import gto, scf
from pyscf.cc.ccd import CCD

import einfold

einsum = partial(np.einsum, optimize=True)


def swap_ij(x):
    return x - x.transpose(1, 0, 2, 3)


def swap_ab(x):
    return x - x.transpose(0, 1, 3, 2)


def update(t, oovv, oooo, vvvv, ovvo, occupied, virtual):
    """The next amplitudes and their energy, in spin orbitals."""
    r = np.zeros(t.shape)
    r += oovv
    r += 0.5 * einsum("abcd,ijcd->ijab", vvvv, t)
    r += 0.5 * einsum("klij,klab->ijab", oooo, t)
    r += 0.25 * einsum("klcd,ijcd,klab->ijab", oovv, t, t)
    r += swap_ij(swap_ab(einsum("kbcj,ikac->ijab", ovvo, t)))
    r += swap_ij(einsum("klcd,ikac,jlbd->ijab", oovv, t, t))
    r -= 0.5 * swap_ij(einsum("klcd,ikdc,ljab->ijab", oovv, t, t))
    r -= 0.5 * swap_ab(einsum("klcd,lkac,ijdb->ijab", oovv, t, t))
    gaps = occupied[:, None] - virtual
    t = r / (gaps[:, None, :, None] + gaps[None, :, None, :])
    return t, 0.25 * np.vdot(oovv, t)


def integrals(field):
    """Blocks of the antisymmetrised integrals <pq||rs>, and the orbitals' energies."""
    spatial = einfold.einsum(
        "pqrs,pi,qj,rk,sl->ikjl", field.mol.intor("int2e"), *[field.mo_coeff] * 4
    )
    spins = np.eye(2)
    direct = einfold.einsum("pqrs,ac,bd->(pa)(qb)(rc)(sd)", spatial, spins, spins)
    g, energies = swap_ab(direct), field.mo_energy.repeat(2)
    o, v = slice(field.mol.nelectron), slice(field.mol.nelectron, None)
    blocks = g[o, o, v, v], g[o, o, o, o], g[v, v, v, v], g[o, v, v, o]
    return *map(np.ascontiguousarray, blocks), energies[o], energies[v]


def solve(step, arrays):
    """The correlation energy, and the time of each iteration."""
    t, energies, seconds = np.zeros(arrays[0].shape), [np.inf, 0], []
    while abs(energies[-1] - energies[-2]) > 1e-10:
        start = perf_counter()
        t, energy = step(t, *arrays)
        seconds.append(perf_counter() - start)
        energies.append(energy)
    return energies[-1], seconds


def main(basis="cc-pvdz"):
    water = gto.M(atom="O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", basis=basis, verbose=0)
    field = scf.RHF(water).run(conv_tol=1e-12)
    energies = {"PySCF": CCD(field).run(conv_tol=1e-10).e_corr}
    print(f"PySCF    {energies['PySCF']:.8f} hartree")
    arrays = integrals(field)
    for name, step in (("einfold", einfold.jit(update)), ("NumPy", update)):
        energies[name], seconds = solve(step, arrays)
        print(
            f"{name:8} {energies[name]:.8f} hartree, {len(seconds)} iterations of "
            f"{np.median(seconds) * 1e3:.1f} ms, the first in {seconds[0] * 1e3:.0f} ms"
        )
    return energies


if __name__ == "__main__":
    main(*sys.argv[1:])
