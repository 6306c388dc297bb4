"""What a primitive is, and the manifest of the rules that each one has."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeAlias

import numpy as np

from einfold.cache import MIB, cached
from einfold.errors import ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.executor.devices import Device
from einfold.planner.bind import MOST_AXES
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.program.tracer import Tracer, as_tracer

RULES = {
    "evaluation": "evaluate",
    "batching": "batch",
    "linearisation": "linearise",
    "transposition": "transpose",
}
"""The manifest's columns, and the method that each is read from."""
FORM_BYTES = 1024
"""About the most that a form takes in a cache, with its term if it is an einsum's operand."""
PRIMITIVES: dict[str, type["Primitive"]] = {}


class Lack(NamedTuple):
    """Why a primitive has no such rule."""

    status: str
    reason: str


NOT_LINEAR = Lack("does not apply", "it is not linear")
_DISCRETE = Lack("does not apply", "its result is an integer or a bool")
NO_DERIVATIVES: Mapping[str, Lack] = {"linearisation": _DISCRETE, "transposition": _DISCRETE}


class Machine(NamedTuple):
    """Where a graph is evaluated."""

    arrays: ModuleType
    """NumPy or CuPy."""
    device: Device = None
    order: str = "any"
    """The layout that a contraction gives its result."""
    dtype: DType | None = None
    """The dtype in which a contraction computes, since its operands may not have been cast."""


class Zero:
    """The tangent of what does not vary. It drops out of a rule's arithmetic."""

    __array_ufunc__ = None

    def __add__(self, other: Any) -> Any:
        return other

    def __sub__(self, other: Any) -> Any:
        return -other

    def __mul__(self, _: Any = None) -> "Zero":
        return self

    __radd__ = __rsub__ = __add__
    __rmul__ = __truediv__ = __neg__ = __mul__


ZERO = Zero()
Tangent: TypeAlias = Any
"""A tracer, or `ZERO`."""


@dataclass(frozen=True)
class Primitive:
    """An operation. Its fields are its parameters, and its methods are its rules.

    A public subclass is registered under its name in snake case. Each rule that it does not
    override needs an entry in `lacks`. `infer`, `cost` and `evaluate` take a form for each
    operand, and the other rules take tracers.
    """

    name: ClassVar[str]
    arity: ClassVar[int | None] = 1
    """How many operands it takes, or None for any number."""
    lacks: ClassVar[Mapping[str, Lack]] = {}

    @property
    def ignored_tangents(self) -> int:
        """How many of its first operands have no part in its derivative."""
        return 0

    def __init_subclass__(cls, is_abstract: bool = False) -> None:
        cls.name = re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower().rstrip("_")
        if not is_abstract:
            PRIMITIVES[cls.name] = cls

    def __call__(self, *given: Any) -> Tracer:
        operands = tuple(map(as_tracer, given))
        form = checked_form(self, *[operand.form for operand in operands])
        return Tracer(form, max([operand.level for operand in operands]), self, operands)

    @property
    def may_be_view(self) -> bool:
        """Whether the result may share the memory of the first operand."""
        return False

    def infer(self, *operands: Any, **_: Any) -> Form:
        """The result's form. It checks everything, because a program may come from anywhere."""
        raise NotImplementedError

    def cost(self, result: Form, *operands: Any, **_: Any) -> tuple[int, int]:
        """At most how many elements it works on, and how many bytes it allocates."""
        return max(prod(form.shape) for form in (result, *operands)), result.nbytes

    def evaluate(self, machine: Machine, *operands: Any, **_: Any) -> Callable[..., Array]:
        """The function from arrays of these forms to the result."""
        self._refuse("evaluation")

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        """The result with the batch as its first axis, as it is of each mapped operand."""
        self._refuse("batching")

    def decompose(self, operands: Sequence[Form], varies: Sequence[bool]) -> Any:
        """The function that applies simpler primitives, if the derivative is taken of those."""
        return None

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """The result's tangent. It is broadcast and cast to the result's form afterwards."""
        self._refuse("linearisation")

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        """The cotangent of an operand in which it is linear, with nothing conjugated. It is summed
        over broadcast axes and cast to the operand's form afterwards."""
        self._refuse("transposition")

    def _refuse(self, rule: str) -> NoReturn:
        reason = f": {self.lacks[rule].reason}" if rule in self.lacks else ""
        raise TraceError(f"{self.name} has no {rule} rule{reason}")


class Linear(Primitive, is_abstract=True):
    """Linear in its inexact operands together, so it is its own linearisation."""

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        return self(*map(_or_zeros, tangents, operands))


def _or_zeros(tangent: Tangent, operand: Tracer) -> Tracer:
    if not operand.form.is_inexact:
        return operand
    return zeros(operand.form) if tangent is ZERO else tangent


def zeros(form: Form) -> Tracer:
    """Zeros as a broadcast, which takes up no memory."""
    return np.broadcast_to(as_tracer(np.zeros((), form.dtype)), form.shape)  # type: ignore


@cached(8 * MIB, lambda *entry: FORM_BYTES * len(entry))
def checked_form(primitive: Primitive, *operands: Form) -> Form:
    return require_possible(primitive.infer(*operands), f"the result of {primitive.name}")


def require_possible(form: Form, owner: str) -> Form:
    """Raise unless an array can have this form. Even an empty one's strides must fit 64 bits."""
    shape, dtype = form
    if len(shape) > MOST_AXES:
        raise ShapeError(f"{owner} has {len(shape)} axes; an array can have {MOST_AXES}")
    if min(shape, default=0) < 0 or prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ShapeError(f"{owner} has shape {shape}, which no array can have")
    return form


def manifest() -> dict[str, dict[str, str]]:
    """The status of each rule of each primitive: "supported", "does not apply" or "refused"."""

    def status(kind: type[Primitive], rule: str) -> str:
        is_overridden = getattr(kind, RULES[rule]) is not getattr(Primitive, RULES[rule])
        return "supported" if is_overridden else kind.lacks[rule].status

    return {
        name: {rule: status(PRIMITIVES[name], rule) for rule in RULES}
        for name in sorted(PRIMITIVES)
    }
