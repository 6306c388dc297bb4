"""The primitives, each with all its rules, and the traced functions that are made of them."""
