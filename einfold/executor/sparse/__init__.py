"""Sparse tensors as lists of entries, and the steps that take them, on every backend."""
