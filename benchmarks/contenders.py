"""Each library, prepared as far as it lets a user prepare a repeated contraction."""

import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import opt_einsum

from benchmarks.suites import Case

Call = Callable[[], Any]
_PEERS = {
    "cpu": {
        "numpy": "numpy",
        "numpy-loop": "numpy",
        "opt_einsum": "opt_einsum",
        "cotengra": "cotengra",
        "torch": "torch",
        "jax": "jax",
        "tblis": "pytblis",
    },
    "gpu": {name: name for name in ("cupy", "opt_einsum", "cotengra", "torch", "jax", "cutensor")}
    | {"cutensornet": "cuquantum"},
}
_MOST_LOOP_TERMS = 2e7  # Past this NumPy's unoptimised loop never wins, and may never end.


def installed_peers(device: str) -> list[str]:
    return [name for name, module in _PEERS[device].items() if find_spec(module)]


def path_for(case: Case) -> list[tuple[int, ...]]:
    """The case's path, or else opt_einsum's best effort, which is not timed."""
    path = (
        case.path
        or opt_einsum.contract_path(case.equation, *case.shapes, shapes=True, optimize="auto-hq")[0]
    )
    return [tuple(entry) for entry in path]


def prepare(name: str, case: Case, arrays: Sequence[Any]) -> Call:
    """A call that does the whole contraction and returns a new result."""
    equation, shapes = case.equation, [tuple(shape) for shape in case.shapes]
    if name == "einfold":
        import einfold

        contraction = einfold.compile(equation, *arrays, optimize=case.path or "auto")
        return lambda: contraction(*arrays)
    if name == "numpy-loop":
        if math.prod(case.sizes.values()) > _MOST_LOOP_TERMS:
            raise ValueError("too slow to try")
        return lambda: np.einsum(equation, *arrays)

    path = path_for(case)
    if name in ("numpy", "cupy"):
        einsum, optimize = __import__(name).einsum, ["einsum_path", *path]
        return lambda: einsum(equation, *arrays, optimize=optimize)
    if name == "cotengra":
        import cotengra

        tree = cotengra.einsum_expression(equation, *shapes, optimize=path)
        return lambda: tree(*arrays)
    if name == "cutensor":
        from benchmarks import cutensor

        return cutensor.expression(equation, arrays, path)
    if name == "cutensornet":
        from cuquantum.tensornet import Network

        network = Network(equation, *arrays, options={"blocking": "auto"})  # It returns at once.
        network.contract_path(optimize={"path": path})
        network.autotune()
        return network.contract
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        held = [jax.numpy.asarray(to_host(array)) for array in arrays]
        jitted = jax.jit(lambda *operands: jax.numpy.einsum(equation, *operands, optimize=path))
        return lambda: jitted(*held).block_until_ready()

    backend = "auto"
    if name == "torch":
        import torch

        arrays, backend, pairwise = list(map(torch.from_dlpack, arrays)), "torch", torch.einsum
    elif name == "tblis":
        import pytblis

        backend, pairwise = "pytblis", pytblis.contract
    if backend != "auto" and len(arrays) == 2:
        return lambda: pairwise(equation, *arrays)
    expression = opt_einsum.contract_expression(equation, *shapes, optimize=path)
    return lambda: expression(*arrays, backend=backend)


def to_host(array: Any) -> Any:
    """Any library's array as NumPy's."""
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)
