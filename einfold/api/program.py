"""A traced function as an object that can be called, stored and sent."""

import json
from collections.abc import Callable
from typing import Any, Self

from einfold.adapters.arrays import as_constant
from einfold.adapters.dispatch import run_graph
from einfold.errors import ProgramError, TraceError
from einfold.executor.devices import move
from einfold.options import NO_OPTIONS, ByLabel
from einfold.program.compiled import CompiledGraph
from einfold.program.costs import multiply_adds_of
from einfold.program.pytree import flatten
from einfold.program.recording import fitted, read_defaults, record
from einfold.program.render import render
from einfold.program.stored import Recording, from_document, to_document
from einfold.program.tracer import Tracer


class Program:
    """A function of arrays as a graph, for fixed shapes and dtypes. Make one with `trace`."""

    def __init__(self, recording: Recording, options: ByLabel = NO_OPTIONS) -> None:
        self._recording, self._options = recording, options
        self._compiled = CompiledGraph(recording.graph, recording.constants, is_reused=True)

    @classmethod
    def trace(cls, fn: Callable[..., Any], *arrays: Any, **options: Any) -> Self:
        """Call `fn` once, on tracers with the shapes and dtypes of `arrays`, and record what it
        does. Any other array that it uses is copied into the program. The options hold for every
        call that does not set them."""
        defaults = read_defaults(options)
        leaves: list[Any] = []
        arguments = flatten(arrays, leaves)
        recording = record(fn, arguments, leaves)
        constants = tuple(as_constant(x, "a captured array") for x in recording.constants)
        return cls(recording._replace(constants=constants), defaults)

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """Run where the arrays live. `memory_limit` bounds the whole program, and the other
        options go to each einsum that did not set them."""
        graph, _, arguments, results = self._recording
        leaves = arguments.leaves_of(arrays, "the program's arguments")
        inputs = [fitted(x, form, at) for at, (x, form) in enumerate(zip(leaves, graph.inputs))]
        if options and Tracer in map(type, inputs):
            raise TraceError("a program that is called with traced values takes no options")
        chosen = ByLabel({**self._options, **read_defaults(options)}) if options else self._options
        return results.filled(iter(run_graph(self._compiled, inputs, (), chosen)))

    @property
    def multiply_adds(self) -> int:
        """Of all its contractions, once common factors are taken out and common steps shared."""
        return sum(multiply_adds_of(self._compiled.on_a_cpu(self._options).planned).values())

    @property
    def peak_bytes(self) -> int:
        """Its working memory on this CPU, beyond the arguments, constants and results."""
        return self._compiled.on_a_cpu(self._options).peak_bytes

    def to_json(self) -> str:
        """The graph with its constants, in a format that later releases read too."""
        constants = tuple(move(array, None) for array in self._recording.constants)
        document = to_document(self._recording._replace(constants=constants))
        return json.dumps(document, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. The graph is checked, and holds no code."""
        try:
            data = json.loads(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise ProgramError(f"the program is not valid JSON: {error}") from None
        return cls(from_document(data))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),), dict(self._options) or None

    def __setstate__(self, options: dict[str, Any]) -> None:
        self._options = read_defaults(options)

    def __str__(self) -> str:
        return render(self._compiled.on_a_cpu(self._options), self._recording.constants)

    def __repr__(self) -> str:
        return f"<einfold.Program of {len(self._recording.graph.steps)} step(s)>"
