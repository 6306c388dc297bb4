"""Calls with sparse operands: their executables, and the plans that describe them."""
