"""NumPy's and CuPy's ways to write things, in terms of the primitives."""
