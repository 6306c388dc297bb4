"""Lowering for the `cpu` backend: each step becomes loops around a block that fits the caches."""
