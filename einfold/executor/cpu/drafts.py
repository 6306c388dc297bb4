"""Drafts: shortcuts for an equation of two operands, whatever their shapes.

They plan light products in machine code (`kernels/drafts.py`). A draft never loads kernels: it
serves the dtypes that a planned call has loaded already.
"""

import sys
from functools import lru_cache

from einfold.executor.backend import Shortcut
from einfold.planner.bind import MOST_AXES
from einfold.planner.parse import Equation

_KITS = f"{__package__}.kits"


def draft_for(equation: Equation) -> Shortcut | None:
    """None unless each label is in two or three of the tensors, once in each."""
    return _draft(equation) if _KITS in sys.modules else None


@lru_cache(maxsize=2048)
def _draft(equation: Equation) -> Shortcut | None:
    from einfold.executor.cpu import kits

    tensors = (*equation.terms, equation.output)
    if len(tensors) != 3 or len(equation.output) > MOST_AXES:
        return None
    a, b, c = axes = [{label: axis for axis, label in enumerate(term)} for term in tensors]
    if (
        any(len(own) < len(term) for own, term in zip(axes, tensors))
        or not a.keys() ^ b.keys() <= c.keys() <= a.keys() | b.keys()
        or not set(map(type, (*a, *b))) <= {str, int}  # Neither an ellipsis nor a window.
    ):
        return None
    groups: list[list[tuple[int, int, int]]] = [[], [], []]
    batch, first, summed = groups
    for label, axis in a.items():
        group = first if label not in b else batch if label in c else summed
        group.append((axis, b.get(label, -1), c.get(label, -1)))
    second = [(-1, axis, c[label]) for label, axis in b.items() if label not in a]
    return kits.bind_draft((len(a), len(b), len(c)), (batch, first, second, summed))
