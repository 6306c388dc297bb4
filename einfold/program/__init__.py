"""Several operations as one graph, and the rules that batch and differentiate it."""

# Importing a primitive registers it, and the NumPy functions that it stands behind.
from einfold.program import contracting
from einfold.program.primitives import einsum, elementwise, indexing, reductions, shapes

__all__ = ["contracting", "einsum", "elementwise", "indexing", "reductions", "shapes"]
