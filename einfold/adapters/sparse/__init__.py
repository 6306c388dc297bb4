"""Calls with a sparse operand of any library."""
