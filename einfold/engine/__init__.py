"""From an equation and plain NumPy or CuPy arrays to a result.

A `Template` stands for an equation and its options. For each new combination of shapes, strides
and dtypes it builds an `Executable`, in `executable.py`, which is the place to start reading.
"""
