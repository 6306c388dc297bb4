"""The kernels: Python that emits LLVM code. Imported only when the disk cache lacks them."""
