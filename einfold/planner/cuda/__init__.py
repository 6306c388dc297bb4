"""Lowering for NVIDIA GPUs: kernels, layouts, workspace and dependencies. It needs no GPU."""
