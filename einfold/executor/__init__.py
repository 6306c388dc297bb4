"""Running schedules on arrays: with NumPy, with compiled CPU kernels, or with CUDA."""
