"""PyTorch's tensors as operands. This package is loaded only once a call has one.

A call passes through these modules, from the first to the last:

- `calls` makes tensors of the operands, and deals with `out`, `alpha` and subclasses;
- `routes` applies autocast, and decides whether autograd has to see the call;
- `nodes` are autograd's nodes, which run the steps of `planner.backward`;
- `evaluation` gives a step to `matmuls`, which are PyTorch's own, or to einfold's `kernels`. While
  PyTorch traces, a call of the operation that `library` registers stands for the kernels.
"""
