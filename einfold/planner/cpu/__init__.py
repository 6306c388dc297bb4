"""Lowering for a CPU. It is written in the subset of `einfold.native.compiler`."""
