"""What the server has, as the client sees it."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

from einfold.errors import ArgumentError
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType
from einfold.schemas.forms import read_form


@dataclass(frozen=True)
class Handle:
    """A tensor on the server. As an operand, it stands for the value that its name has then."""

    name: str
    shape: Shape
    dtype: DType

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse, since NumPy would otherwise take a handle for a scalar of dtype object."""
        raise ArgumentError(
            f"{self.name!r} is a handle to a tensor on a server, not an array: give it as an "
            "operand to that client's einsum, einsum_into, run or submit, or download it with get"
        )

    @classmethod
    def _read(cls, info: dict[str, Any]) -> Self:
        return cls(info["name"], *read_form(info))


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

    @classmethod
    def _read(cls, info: dict[str, Any]) -> Self:
        error = info["error"] and info["error"]["detail"]
        slices = info["slices_done"], info["slice_count"]
        return cls(info["state"], info["fraction"], info["attempts"], error, *slices)
