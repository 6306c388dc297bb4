"""Running a list of contractions and elementwise operations as one CUDA graph."""
