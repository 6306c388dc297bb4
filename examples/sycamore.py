"""One amplitude of a 53-qubit circuit in the style of Google's Sycamore, beside cotengra.

    python -m examples.sycamore --backend cuda
    python -m examples.sycamore --workers 2 --max-size 16777216 --share 0.125

Both libraries get the same network and the same bound on intermediates, and each contracts its own
order. einfold searches for about 15 seconds of one core. cotengra searches for 60, reconfiguring
each tree, and then slices the best. It does best with kahypar, cmaes and cotengrust installed.
"""

import argparse
import itertools
import json
import math
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cotengra
import numpy as np

import einfold
from examples.circuit_amplitude import as_network

_PAULIS = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]])
ROOTS = [(np.eye(2) - 1j * p) / 2**0.5 for p in (*_PAULIS, sum(_PAULIS) / 2**0.5)]
"""The square roots of X, Y and W, up to a phase."""
FSIM = np.array([[1, 0, 0, 0], [0, 0, -1j, 0], [0, -1j, 0, 0], [0, 0, 0, np.exp(-1j * np.pi / 6)]])


def circuit(rows=9, columns=12, depth=12):
    """Its two-qubit gates, each with the one-qubit gates before it multiplied in, and a bit string.
    The qubits lie on a diagonal grid that lacks one corner, coupled in the pattern ABCDCDAB."""
    rng = np.random.default_rng(0)
    sites = [(y, x) for y in range(rows) for x in range(columns) if (y + x) % 2 == 0][1:]
    qubits = {site: number for number, site in enumerate(sites)}
    waiting, gates = [np.eye(2)] * len(sites), []
    for layer in itertools.islice(itertools.cycle("ABCDCDAB"), depth):
        waiting = [ROOTS[rng.integers(3)] @ earlier for earlier in waiting]
        for (y, x), a in qubits.items():
            b = qubits.get((y + 1, x + (1 if layer in "AB" else -1)))
            if b is not None and y % 2 == (layer in "BD"):
                gate = FSIM @ np.kron(waiting[a], waiting[b])
                gates.append(((a, b), gate.reshape(2, 2, 2, 2)))
                waiting[a] = waiting[b] = np.eye(2)
    return gates, rng.integers(2, size=len(sites))


def without_vectors(network):
    """The same amplitude, with the first and the last state multiplied into their gates."""
    tensors = list(zip(network[:-1:2], network[1::2]))
    vectors = {labels[0]: array for array, labels in tensors if array.ndim == 1}
    arguments = []
    for gate, labels in (each for each in tensors if each[0].ndim > 1):
        ends = [each for label in labels if label in vectors for each in (vectors[label], [label])]
        kept = [label for label in labels if label not in vectors]
        arguments += [einfold.einsum(gate, labels, *ends, kept).astype(np.complex64), kept]
    return [*arguments, []]


def for_cotengra(network):
    inputs = [tuple(map(cotengra.get_symbol, labels)) for labels in network[1::2]]
    return inputs, (), dict.fromkeys(itertools.chain(*inputs), 2)


def search(network, max_size, seconds):
    """Both libraries' orders, as JSON-ready data."""
    plan = einfold.plan(*network, optimize="anneal", max_size=max_size)
    optimizer = cotengra.HyperOptimizer(
        minimize="combo", reconf_opts={}, max_time=seconds, max_repeats=10**6, parallel=False
    )
    tree = optimizer.search(*for_cotengra(network)).slice_and_reconfigure(
        max_size, minimize="combo"
    )
    return {"plan": plan.to_dict(), "path": tree.get_path(), "sliced": list(tree.sliced_inds)}


def tree_of(network, orders):
    inputs, output, sizes = for_cotengra(network)
    tree = cotengra.ContractionTree.from_path(inputs, output, sizes, path=orders["path"])
    for label in orders["sliced"]:
        tree.remove_ind_(label)
    return tree


class Enough(Exception):
    """It stops a run, with the share of its slices that are done."""


def by_einfold(network, share, **options):
    """A function that gives the amplitude, or None, and the share of the slices that it ran."""

    def stop_early(done, total):
        if share * total <= done < total:
            raise Enough(done / total)

    contraction = einfold.compile(*network, **options, progress=stop_early)

    def run():
        try:
            return complex(contraction(*network[:-1:2])), 1
        except Enough as stop:
            return None, stop.args[0]

    return run


def by_cotengra(network, share, tree, cluster):
    arrays, numbers = network[:-1:2], range(math.ceil(share * tree.nslices))
    if cluster is None:
        sum_of_slices(tree, arrays, [0])  # CuPy compiles its kernels as it first needs them.

    def run():
        if cluster is None:
            total = sum_of_slices(tree, arrays, numbers)
        else:
            workers = len(cluster.nthreads())
            shares = [numbers[at::workers] for at in range(workers)]
            total = sum(
                cluster.gather([cluster.submit(sum_of_slices, tree, arrays, x) for x in shares])
            )
        return total if len(numbers) == tree.nslices else None, len(numbers) / tree.nslices

    return run


def sum_of_slices(tree, arrays, numbers):
    return complex(sum(tree.contract_slice(arrays, number) for number in numbers))


def timed(name, multiply_adds, slices, prepare):
    """Print how long a library takes, and return its amplitude if all the slices ran."""
    start = time.perf_counter()
    run = prepare()
    ready = time.perf_counter()
    amplitude, share = run()
    seconds = (time.perf_counter() - ready) / share
    outcome = f"from {share:.1%} of them" if amplitude is None else f"amplitude {amplitude:.5e}"
    cost = f"2^{math.log2(multiply_adds):.1f} multiply-adds in {slices:,} slices"
    print(f"{name:>8}: {cost}, ready in {ready - start:.2f} s, {seconds:.2f} s, {outcome}")
    return amplitude


def main(
    rows=9,
    columns=12,
    depth=12,
    max_size=2**28,
    search_seconds=60,
    backend="cpu",
    workers=0,
    share=1.0,
    saved=None,
):
    gates, bits = circuit(rows, columns, depth)
    network = without_vectors(as_network(gates, bits))
    file = Path(saved or ".") / f"sycamore-{len(bits)}-{depth}-{max_size}.json"
    if saved and file.exists():
        orders = json.loads(file.read_text())
    else:
        orders = search(network, max_size, search_seconds)
        if saved:
            file.write_text(json.dumps(orders))
    plan, tree = orders["plan"], tree_of(network, orders)
    print(f"{len(bits)} qubits, depth {depth}, {len(gates)} two-qubit gates")

    with ExitStack() as stack:
        cluster = None
        if workers:
            from distributed import Client

            cluster = stack.enter_context(Client(n_workers=workers, threads_per_worker=1))
        elif backend == "cuda":
            import cupy

            network[:-1:2] = map(cupy.asarray, network[:-1:2])
        ours = partial(by_einfold, network, share, optimize=plan, backend=backend, executor=cluster)
        if share < 1:  # Both samples have the same number of multiply-adds.
            share = min(share * plan["executed_multiply_adds"] / tree.contraction_cost(), 1)
        theirs = partial(by_cotengra, network, share, tree, cluster)
        return (
            timed("einfold", plan["executed_multiply_adds"], plan["slice_count"], ours),
            timed("cotengra", tree.contraction_cost(), tree.nslices, theirs),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for name in ("--rows", "--columns", "--depth", "--max-size"):
        parser.add_argument(name, type=int)
    parser.add_argument("--search-seconds", type=float, help="for cotengra")
    parser.add_argument("--backend", choices=["cpu", "cuda"])
    parser.add_argument("--workers", type=int, help="start this many Dask workers")
    parser.add_argument("--share", type=float, help="time only this share of einfold's slices")
    parser.add_argument("--saved", help="a folder that keeps the orders for the next run")
    main(**vars(parser.parse_args()))
