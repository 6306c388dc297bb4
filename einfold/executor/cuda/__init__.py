"""The `cuda` backend: generated kernels and cuBLAS, on CuPy's memory and streams."""
