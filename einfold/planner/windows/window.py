"""A window whose labels have numbers."""

from typing import NamedTuple


class Window(NamedTuple):
    """The position along `axis` is `offset`, plus each label's position times its coefficient."""

    axis: int
    """A label of its own, whose size is the stored length."""
    terms: tuple[tuple[int, int], ...]
    """Labels and their coefficients. Those of size 1 are left out."""
    offset: int
    clamps: bool
    """Whether a position outside the axis moves to its edge. If not, the term is left out."""

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(label for label, _ in self.terms)
