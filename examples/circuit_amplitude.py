"""One amplitude of a random quantum circuit, inside a memory limit that its network is far past.

The answer is checked against a state vector, which NumPy updates one gate at a time.
"""

import argparse
from itertools import count

import numpy as np

import einfold


def random_circuit(rows, columns, depth, rng):
    """Layers of random two-qubit gates on a grid. Each gate has axes (out, out, in, in)."""
    grid = np.arange(rows * columns).reshape(rows, columns)
    patterns = [
        zip(lines[start:-1:2].flat, lines[start + 1 :: 2].flat)
        for start in (0, 1)
        for lines in (grid, grid.T)
    ]
    layers = [list(pairs) for pairs in patterns]
    for layer in range(depth):
        for pair in layers[layer % len(layers)]:
            unitary, _ = np.linalg.qr(rng.normal(size=(4, 4)) + 1j * rng.normal(size=(4, 4)))
            yield pair, unitary.reshape(2, 2, 2, 2)


def as_network(gates, bits):
    """The amplitude of `bits` in einsum's interleaved form, with a label for each piece of wire."""
    basis, labels = np.eye(2, dtype=complex), count()
    wires = [next(labels) for _ in bits]
    arguments = [each for wire in wires for each in (basis[0], [wire])]
    for (a, b), gate in gates:
        inputs = [wires[a], wires[b]]
        wires[a], wires[b] = next(labels), next(labels)
        arguments += [gate, [wires[a], wires[b], *inputs]]
    for wire, bit in zip(wires, bits):
        arguments += [basis[bit], [wire]]
    return [*arguments, []]


def by_state_vector(gates, bits):
    state = np.zeros((2,) * len(bits), complex)
    state[(0,) * len(bits)] = 1
    for pair, gate in gates:
        state = np.moveaxis(np.tensordot(gate, state, ((2, 3), pair)), (0, 1), pair)
    return state[tuple(bits)]


def main(rows=4, columns=5, depth=16, memory_limit="2MiB"):
    rng = np.random.default_rng(0)
    gates = list(random_circuit(rows, columns, depth, rng))
    bits = rng.integers(2, size=rows * columns)
    network = as_network(gates, bits)

    whole = einfold.plan(*network)
    sliced = einfold.plan(*network, memory_limit=memory_limit)
    print(f"{len(bits)} qubits, {len(gates)} gates")
    for plan in (whole, sliced):
        print(
            f"{plan.slice_count:>6,} slice(s): {plan.peak_bytes / 2**20:7.2f} MiB, "
            f"{plan.multiply_adds:.2e} multiply-adds"
        )

    amplitude = einfold.einsum(*network, optimize=sliced, progress=True)
    reference = by_state_vector(gates, bits)
    print(f"einfold:      {amplitude:.12e}\nstate vector: {reference:.12e}")
    np.testing.assert_allclose(amplitude, reference, rtol=1e-9)
    return whole, sliced


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name in ("--rows", "--columns", "--depth"):
        parser.add_argument(name, type=int)
    parser.add_argument("--memory-limit")
    main(**vars(parser.parse_args()))
