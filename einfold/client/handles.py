"""What the server has, as the client sees it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from einfold.client.tracing import Capturable, is_tracing
from einfold.errors import ArgumentError, DTypeError
from einfold.options import shown
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType
from einfold.schemas.forms import read_form
from einfold.schemas.names import Reference, checked_name


@dataclass(frozen=True)
class Handle(Capturable):
    """A tensor on the server. As an operand, it stands for the value that its name has then.

    In a function that `run` or `submit` traces, it can be used as a traced value can.
    """

    name: str
    shape: Shape
    dtype: DType
    owner: str | None = None
    """Whose it is, if it is shared. Otherwise it stands for a name of the client that uses it."""
    entries: int | None = None
    """How many it stores, if it is sparse."""

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse, since NumPy would otherwise take a handle for a scalar of dtype object."""
        raise ArgumentError(
            f"{self.name!r} is a handle to a tensor on a server, not an array: give it as an "
            "operand to that client's einsum, einsum_into, run or submit, or download it with get"
        )

    def __eq__(self, other: object) -> Any:
        """Handles are equal if they name the same tensor. A traced function compares elements."""
        if is_tracing.get():
            return self._tracer() == other
        return isinstance(other, Handle) and vars(self) == vars(other)

    def __ne__(self, other: object) -> Any:
        return self._tracer() != other if is_tracing.get() else not self == other

    @classmethod
    def _read(cls, info: dict[str, Any]) -> Self:
        form = read_form(info)
        return cls(info["name"], form.shape, form.dtype, info.get("owner"), info.get("entries"))


def reference_to(tensor: Any) -> Reference:
    """The tensor that a name or a handle stands for."""
    if isinstance(tensor, Handle):
        return Reference(checked_name(tensor.name), tensor.owner)
    return Reference(checked_name(tensor))


def require_no_names(operands: Iterable[Any]) -> None:
    for position, operand in enumerate(operands):
        if isinstance(operand, str):
            raise DTypeError(
                f"operand {position} is the text {shown(operand)}; if that is the name of a "
                f"resident tensor, give its handle: client.tensor({shown(operand)})"
            )


@dataclass(frozen=True)
class Progress:
    """How far a job is."""

    state: str
    """`"queued"`, `"running"`, `"done"`, `"failed"` or `"cancelled"`."""
    fraction: float
    """The share of its multiply-adds that are done, from 0 to 1."""
    attempts: int
    """How many times it has been started."""
    error: str | None
    """Why it failed."""
    slices_done: int = 0
    slice_count: int = 1
    """The number of slices in the job's plan, which is 1 if that is not sliced."""
    elapsed_seconds: float = 0
    """How long it has run, in all its attempts."""
    remaining_seconds: float | None = None
    """An estimate from its pace, or None until it has one."""

    @classmethod
    def _read(cls, info: dict[str, Any]) -> Self:
        error = info["error"] and info["error"]["detail"]
        slices = info["slices_done"], info["slice_count"]
        seconds = info.get("elapsed_seconds", 0), info.get("remaining_seconds")
        return cls(info["state"], info["fraction"], info["attempts"], error, *slices, *seconds)
