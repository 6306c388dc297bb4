"""What the primitives that contract have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from einfold.errors import OptionError
from einfold.executor.backend import Array
from einfold.options import DEFAULTS, ByLabel, Options, read_options
from einfold.planner.bind import bind
from einfold.planner.form import Form
from einfold.planner.order.paths import Path, tree_from_path
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import parse
from einfold.program.checks import same_dtype
from einfold.program.einsums import compile_einsum
from einfold.program.primitive import Machine, Primitive
from einfold.program.subscripts import Subscripts, Term, labels_of
from einfold.program.tracer import Tracer

LIMITS = ("memory_limit", "max_size")
STORED_OPTIONS = ("optimize", "minimize", "time_limit", "seed", "backend", "precision", *LIMITS)
"""The options that say how a contraction is computed, and not what."""


def stored_options(options: Options) -> ByLabel:
    """Those of them that differ from their defaults."""
    return ByLabel(
        (name, value)
        for name, value, default in zip(Options._fields, options, DEFAULTS)
        if name in STORED_OPTIONS and value != default
    )


@dataclass(frozen=True)
class Contracting(Primitive, is_abstract=True):
    """A primitive that runs an einsum. Its operands have the dtype of its result."""

    subscripts: Subscripts
    semiring: str
    options: ByLabel
    path: Path | None
    """The order that planning chose. It comes before `optimize`."""
    names: tuple[str, ...] = field(default=(), compare=False, kw_only=True)
    """What the user called each label, or "". They are only for printing."""

    arity = None

    @property
    def call(self) -> tuple[str, dict[str, Any]]:
        """The equation and the options of the einsum that it runs."""
        return self.spelled(())

    def spelled(self, names: Sequence[str]) -> tuple[str, dict[str, Any]]:
        equation, options = self.subscripts.spelled(names)
        planned = {} if self.path is None else {"optimize": self.path}
        return equation, {**self.options, **options, **planned, "semiring": self.semiring}

    @property
    def runs(self) -> int:
        """At most how many times it runs that einsum."""
        return 1

    @property
    def is_limited(self) -> bool:
        """Whether it has a limit on memory. If so it is never cut into steps, whose results would
        have to be kept whole."""
        return any(self.options.get(limit) is not None for limit in LIMITS)

    def infer(self, *operands: Form) -> Form:
        shapes = [form.shape for form in operands]
        self.subscripts.require_fit(shapes)
        require_stored(self.options)
        if self.path is not None:
            tree_from_path(self.path, len(operands))
        equation, options = self.call
        dtype = same_dtype(*operands)
        network = bind(parse(equation), shapes, [dtype] * len(shapes), None, read_options(options))
        return Form(network.shape, dtype)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        subscripts = self.subscripts.batched(len(operands[is_mapped.index(True)]), is_mapped)
        return self.renumbered(subscripts, path=None)(*operands)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        """An operand and the output change places."""
        terms, output, _ = self.subscripts
        swapped = (*terms[:position], output, *terms[position + 1 :])
        return self.over(swapped, terms[position], replaced(operands, position, cotangent))

    def over(self, terms: Sequence[Term], output: Term, operands: Sequence[Tracer]) -> Tracer:
        """Another contraction of this kind, written in this one's labels."""
        subscripts = Subscripts(tuple(terms), output, self.subscripts.sizes)
        return self.rewritten(subscripts)(*operands)

    def rewritten(self, subscripts: Subscripts) -> Self:
        """Another equation with the same options, but for a path, which would not fit it."""
        options = ByLabel((k, v) for k, v in self.options.items() if not isinstance(v, tuple))
        return self.renumbered(subscripts, options=options, path=None)

    def renumbered(self, subscripts: Subscripts, **changes: Any) -> Self:
        """The primitive with other subscripts, which are given in this one's labels."""
        known = dict(enumerate(self.names))
        names = tuple(known.get(label, "") for label in labels_of(subscripts.axes))
        return replace(self, subscripts=subscripts.renumbered(), names=names, **changes)

    def _contraction(self, machine: Machine, operands: Sequence[Form]) -> Callable[..., Array]:
        contract = compile_einsum(
            self.call, operands, machine.device, order=machine.order, dtype=machine.dtype
        ).contract
        return lambda *arrays: contract(arrays)


def require_stored(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in STORED_OPTIONS:
            raise OptionError(
                f"a program takes no option {name!r} here; it takes {', '.join(STORED_OPTIONS)}"
            )
    read_options_and_strategy(options)


def replaced(operands: Sequence[Tracer], position: int, operand: Tracer) -> list[Tracer]:
    return [*operands[:position], operand, *operands[position + 1 :]]
