"""PyTorch's tensors as operands. This package is loaded only once a call has one."""
