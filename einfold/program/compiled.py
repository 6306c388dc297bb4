"""A graph with its constants, which runs on arrays and is replayed on tracers."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from einfold.cache import MIB, Cache, cached
from einfold.errors import TraceError
from einfold.executor.backend import Array
from einfold.executor.backends import get_fuser, making_constants
from einfold.executor.devices import Device, common_device, current, is_cupy, move
from einfold.options import NO_OPTIONS, ByLabel
from einfold.program.execution import as_own_error
from einfold.program.fusion.support import is_literal
from einfold.program.graph import Closure, Graph, open_levels, replay
from einfold.program.prepared import Prepared, prepare
from einfold.program.primitive import Machine
from einfold.program.primitives.contracting import Contracting
from einfold.program.tracer import Tracer

_EDGE_BYTES = 1024  # For each value that a graph holds or reads.
_EINSUM_BYTES = 48 * 1024  # A plan with its kernels' tables. Equal steps share one.
_VARIANTS_BYTES = 32 * MIB


_Variant = tuple[Prepared, Callable[..., Sequence[Array]]]


class CompiledGraph:
    """A graph that is planned and compiled on its first run, for each device and set of options."""

    def __init__(
        self, graph: Graph, constants: Sequence[Array] = (), is_reused: bool = False
    ) -> None:
        """A GPU fuses its steps only if it `is_reused`, since that takes a compiler."""
        self.graph, self.constants, self._is_reused = graph, tuple(constants), is_reused
        self._variants: Cache[tuple[Device, ByLabel], _Variant] = Cache(_VARIANTS_BYTES)

    @property
    def nbytes(self) -> int:
        """About how much memory it holds once it has run."""
        return _bytes_of(self.graph) + sum(array.nbytes for array in self.constants)

    def run(
        self, inputs: Sequence[Array], movable: Collection[int] = (), options: ByLabel = NO_OPTIONS
    ) -> list[Any]:
        """The outputs for NumPy or CuPy arrays. Host arrays at the `movable` positions, such as
        those that a function captured, follow the others to their device."""
        device = None
        if "cupy" in sys.modules:
            placed = [x for at, x in enumerate(inputs) if at not in movable or is_cupy(x)]
            device = common_device([*placed, *filter(is_cupy, self.constants)])
        with current(device):
            key = device, options
            _, run = self._variants.get(key) or self._load(*key)
            if device is not None:
                inputs = [move(x, device) if type(x) is np.ndarray else x for x in inputs]
            try:
                outputs = run(*inputs)
            except MemoryError as error:
                raise as_own_error(error) from None
        if device is None:  # As einsum does, it gives a NumPy scalar for a result without axes.
            return [x if x.ndim else x[()] for x in outputs]
        return list(outputs)

    def on_a_cpu(self, options: ByLabel) -> Prepared:
        """How it would run there."""
        return (self._variants.get((None, options)) or self._load(None, options))[0]

    def fast_path(
        self, device: Device, options: ByLabel
    ) -> Callable[[tuple[Any, ...]], Any] | None:
        """The `FusedRun`'s, if it has run on that device as one."""
        variant = self._variants.get((device, options))
        return variant[0].fast_path if variant else None

    def replay(self, inputs: Sequence[Any]) -> list[Tracer]:
        """The outputs, as a part of the trace that some of the inputs belong to."""
        for x in inputs:
            if type(x) is Tracer and x.level and x.level not in open_levels:
                raise TraceError(f"{x} was kept from a trace that has ended")
        return [x.apart() for x in replay(self.graph, [*inputs, *self.constants])]

    def _load(self, device: Device, options: ByLabel) -> _Variant:
        with making_constants(None if all(map(is_literal, self.constants)) else device):
            constants = [x if is_literal(x) else move(x, device) for x in self.constants]
        fuser = get_fuser(device) if device is None or self._is_reused else None
        prepared = prepare(self.graph, constants, fuser, options)
        variant = prepared, prepared.load(machine_of(device), constants)
        # On the host all the variants share the constants.
        nbytes = _bytes_of(self.graph) if device is None else self.nbytes
        return self._variants.put((device, options), variant, nbytes)


@cached(64 * MIB, lambda compiled, *_: compiled.nbytes)
def transformed(transform: Callable[..., Closure], *arguments: Any) -> CompiledGraph:
    """A function is traced on every call, but its graph is transformed and compiled only once."""
    return CompiledGraph(*transform(*arguments))


def machine_of(device: Device) -> Machine:
    return Machine(np if device is None else sys.modules["cupy"], device)


def _bytes_of(graph: Graph) -> int:
    einsums = {step.primitive for step in graph.steps if isinstance(step.primitive, Contracting)}
    edges = len(graph.inputs) + sum([1 + len(step.operands) for step in graph.steps])
    return _EDGE_BYTES * edges + _EINSUM_BYTES * len(einsums)
