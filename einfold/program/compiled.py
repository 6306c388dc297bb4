"""A graph with its constants, which runs on arrays and is replayed on tracers."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from einfold.errors import TraceError
from einfold.executor.backend import Array
from einfold.executor.devices import Device, common_device, current, is_cupy, move
from einfold.options import ByLabel
from einfold.program.execution import Interpreter
from einfold.program.graph import Closure, Graph, replay
from einfold.program.planning import planned
from einfold.program.primitive import Machine
from einfold.program.tracer import Tracer

_ROUTINES_KEPT = 256
_VARIANTS_KEPT = 8  # Per routine: devices and sets of options.
NO_OPTIONS = ByLabel()
open_levels: set[int] = set()
"""Of the traces whose functions have not returned yet, in any thread."""


class CompiledGraph:
    """It plans and compiles on its first call with arrays."""

    def __init__(self, graph: Graph, constants: Sequence[Array] = ()) -> None:
        self.graph, self.constants = graph, tuple(constants)
        self._ready = lru_cache(_VARIANTS_KEPT)(partial(_prepare, graph, self.constants))

    def __call__(
        self,
        arguments: Sequence[Any],
        captured: Sequence[Any] = (),
        later: Sequence[Any] = (),
        options: ByLabel = NO_OPTIONS,
    ) -> list[Any]:
        """The inputs are in the order of the parameters. What a function `captured` on the host
        follows the others to their device."""
        inputs = [*arguments, *captured, *later]
        if Tracer in map(type, inputs):
            for x in inputs:
                if type(x) is Tracer and x.level and x.level not in open_levels:
                    raise TraceError(f"{x} was kept from a trace that has ended")
            return replay(self.graph, [*inputs, *self.constants])
        device = None
        if "cupy" in sys.modules:
            device = common_device(
                [*arguments, *later, *filter(is_cupy, [*captured, *self.constants])]
            )
        with current(device):
            executable, constants = self._ready(device, options)
            if device is not None:
                inputs = [move(x, device) if type(x) is np.ndarray else x for x in inputs]
            outputs = executable.run([*inputs, *constants])
        if device is None:  # As einsum does, it gives a NumPy scalar for a result without axes.
            return [x if x.ndim else x[()] for x in outputs]
        return outputs


@lru_cache(maxsize=_ROUTINES_KEPT)
def transformed(transform: Callable[..., Closure], *arguments: Any) -> CompiledGraph:
    """A function is traced on every call, but its graph is transformed and compiled only once."""
    return CompiledGraph(*transform(*arguments))


def load(graph: Graph, device: Device) -> Interpreter:
    """For a planned graph. `device` must be the current one."""
    arrays = np if device is None else sys.modules["cupy"]
    return Interpreter(graph, Machine(arrays, device))


def _prepare(
    graph: Graph, constants: Sequence[Array], device: Device, options: ByLabel
) -> tuple[Interpreter, list[Array]]:
    return load(planned(graph, options), device), [move(x, device) for x in constants]
