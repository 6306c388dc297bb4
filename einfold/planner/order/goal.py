"""What a search is asked for, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple

from einfold.planner.bind import Labels
from einfold.planner.order.graph import Tree

SearchReport = Callable[[float, float], None]
"""Takes the share of a search that is done, and log2 of the best cost so far."""


class Goal(NamedTuple):
    """What makes one order better than another, and how long to look."""

    minimize: str = "time"
    constants: frozenset[int] = frozenset()
    """Operands that every call shares, so that steps on them alone run once."""
    max_size: int | None = None
    """The most elements in an intermediate. The operands and the result may have more."""
    whole: frozenset[int] = frozenset()
    """Labels that must not be sliced."""
    time_limit: float | None = None
    seed: int = 0


class Order(NamedTuple):
    """A tree, to be run once for each combination of indices of the sliced labels. A step whose
    operands have none of those labels runs only once."""

    tree: Tree
    sliced: Labels = ()
