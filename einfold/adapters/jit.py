"""The graphs of a function that is traced once for each kind of call."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from inspect import Parameter, signature
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from einfold.adapters.arrays import as_constant
from einfold.adapters.dispatch import run_graph
from einfold.adapters.transforms import run_with_captured
from einfold.cache import MIB, Cache
from einfold.engine.operands import Kind, kind_of
from einfold.errors import ArgumentError, DTypeError
from einfold.executor.devices import Device, device_of, is_cupy
from einfold.options import ByLabel
from einfold.program.compiled import CompiledGraph
from einfold.program.pytree import LEAF, PyTree, flatten, row
from einfold.program.recording import traced
from einfold.program.tracer import as_numbers, form_of, is_weak

_GRAPHS_BYTES = 256 * MIB
_FAST_PATHS_KEPT = 4


class SplitCall(NamedTuple):
    """A call's static arguments apart from its others."""

    function: Callable[..., Any]
    """It takes the other positional arguments, and then a dict of the other keywords if any."""
    others: tuple[Any, ...]
    statics: Hashable


class JitCache:
    def __init__(self, fn: Callable[..., Any], static: Sequence[int], options: ByLabel) -> None:
        self._fn, self._static, self.options = fn, static, options
        self._static_names = set(_names_at(fn, static))
        self._graphs: Cache[Hashable, tuple[CompiledGraph, PyTree]] = Cache(_GRAPHS_BYTES)
        self.fast_paths: tuple[tuple[Callable[..., Any], Callable[..., Any]], ...] = ()
        """For the latest calls whose arguments were all plain arrays: a function from those to the
        outputs or None, and one from the outputs to the results."""

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        function, others, statics = self.split(arguments, keywords)
        leaves: list[Any] = []
        pytree = flatten(others, leaves)
        arrays = list(map(_as_argument, leaves))
        key = (
            pytree,
            statics,
            *[(x.shape, x.dtype) if type(x) is np.ndarray else form_of(x) for x in arrays],
            *map(is_weak, leaves),
        )
        if (entry := self._graphs.get(key)) is None:
            (graph, captured), results = traced(
                function, pytree, leaves, list(map(form_of, arrays))
            )
            # Such values mean more than their elements, and may belong to this call alone.
            if {Kind.TRACED, Kind.DISPATCHING}.intersection(map(kind_of, captured)):
                outputs = run_with_captured(CompiledGraph(graph), arrays, captured)
                return results.filled(iter(outputs))
            constants = [as_constant(x, "a captured array") for x in captured]
            compiled = CompiledGraph(graph, constants, is_reused=True)
            entry = self._graphs.put(key, (compiled, results), compiled.nbytes)
        compiled, results = entry
        movable = [at for at, x in enumerate(arrays) if x is not leaves[at]]  # Such as numbers.
        outputs = run_graph(compiled, arrays, movable, self.options)
        is_flat = arguments and not (statics or keywords) and all(map(_is_plain, arguments))
        device = device_of(outputs[0]) if outputs and is_cupy(outputs[0]) else None
        if is_flat and (path := compiled.fast_path(device, self.options)):
            others = tuple(each for each in self.fast_paths if each[0] is not path)
            self.fast_paths = ((path, _finisher(compiled, results, device)), *others)[
                :_FAST_PATHS_KEPT
            ]
        return results.filled(iter(outputs))

    def split(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> SplitCall:
        if not self._static and not keywords:
            return SplitCall(self._fn, arguments, ())
        count = len(arguments)
        fixed = {at % count: arguments[at] for at in self._static if -count <= at < count}
        named = {name: x for name, x in keywords.items() if name in self._static_names}
        varying = {name: x for name, x in sorted(keywords.items()) if name not in named}
        statics = bool(varying), *map(_exactly, (*fixed.items(), *named.items()))
        try:
            hash(statics)
        except TypeError as error:
            raise ArgumentError(f"a static argument must be hashable: {error}") from None

        def function(*given: Any) -> Any:
            rest = iter(given)
            positional = [fixed[at] if at in fixed else next(rest) for at in range(count)]
            return self._fn(*positional, **next(rest, {}), **named)

        others = (
            *(x for at, x in enumerate(arguments) if at not in fixed),
            *[varying] * bool(varying),
        )
        return SplitCall(function, others, statics)


def _names_at(fn: Callable[..., Any], positions: Sequence[int]) -> Iterator[str]:
    """A static argument stays so when it is given by name."""
    for at, each in enumerate(signature(fn).parameters.values() if positions else ()):
        if at in positions and each.kind is not Parameter.VAR_POSITIONAL:
            yield each.name


def _exactly(value: Any) -> Any:
    """A key that tells apart what is equal but traces otherwise: 1 and 1.0, or 0.0 and -0.0."""
    if type(value) is tuple:
        return tuple(map(_exactly, value))
    return type(value), repr(value) if isinstance(value, float | complex) else value


def _is_plain(argument: Any) -> bool:
    return type(argument) is np.ndarray or is_cupy(argument)


def _as_argument(leaf: Any) -> Any:
    try:
        return as_numbers(leaf)
    except DTypeError as error:
        is_array = hasattr(leaf, "shape")
        raise error if is_array else DTypeError(f"{error}; name it in static_argnums") from None


def _finisher(
    compiled: CompiledGraph, results: PyTree, device: Device
) -> Callable[[tuple[Any, ...]], Any]:
    if device is None and not all(form.shape for form in compiled.graph.results):
        return lambda outputs: results.filled(x if x.ndim else x[()] for x in outputs)
    if results == row(len(compiled.graph.outputs)):
        return tuple
    return itemgetter(0) if results == LEAF else lambda outputs: results.filled(iter(outputs))
