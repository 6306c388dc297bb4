"""Windows: affine indices, which put several labels on one axis."""
