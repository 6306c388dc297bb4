"""Runs of a graph's steps become lists of operations, for one compiled call or one CUDA graph."""
