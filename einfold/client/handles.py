"""What the server has, as the client sees it."""

from dataclasses import dataclass
from typing import Any, Self

from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType
from einfold.schemas.forms import read_form


@dataclass(frozen=True)
class Handle:
    """A tensor on the server. As an operand, it stands for the value that its name has then."""

    name: str
    shape: Shape
    dtype: DType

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

    @classmethod
    def _read(cls, info: dict[str, Any]) -> Self:
        error = info["error"] and info["error"]["detail"]
        return cls(info["state"], info["fraction"], info["attempts"], error)
