"""The pass that slices a problem until it fits its limits.

A slice fixes each sliced label at one index. A chunk is a box of neighbouring slices that run at
once, which keeps matrix products from turning into products of vectors.
"""
