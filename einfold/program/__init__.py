"""Several operations as one graph, and the rules that batch and differentiate it."""

# Importing a primitive registers it, and the NumPy functions that it stands behind.
from einfold.program.primitives import bits, dequantize, functions, scatters, sorting, sparse
from einfold.program.spellings import arrays, composites, keys, products, writes

__all__ = [
    "arrays",
    "bits",
    "composites",
    "dequantize",
    "functions",
    "keys",
    "products",
    "scatters",
    "sorting",
    "sparse",
    "writes",
]
