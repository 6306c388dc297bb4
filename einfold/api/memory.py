"""Giving back the memory that einfold keeps between calls."""

from einfold.cache import release_all


def release_memory() -> None:
    """Free the cached plans, workspaces, spare blocks and graphs that no live `Contraction` or
    captured graph needs. Later calls give the same results, and plan and allocate again."""
    release_all()
