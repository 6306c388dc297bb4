"""The `cpu` backend: a schedule is encoded as tables, which compiled kernels walk."""
