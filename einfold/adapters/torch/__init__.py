"""PyTorch's tensors as operands. This is loaded only once a call has one."""
