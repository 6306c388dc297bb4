"""From a blueprint to the contraction that runs it."""

from collections.abc import Mapping

from einfold.api.blueprint import Blueprint
from einfold.api.constants import fold
from einfold.api.contraction import Contraction
from einfold.api.placement import current
from einfold.executor.backend import Array, ArrayForm


def contraction_of(
    blueprint: Blueprint,
    forms: tuple[ArrayForm, ...],
    aligned: tuple[bool, ...] | None = None,
    constants: Mapping[int, Array] = {},
) -> Contraction:
    """`forms` and `aligned` are of the operands that are not `constants`."""
    with current(blueprint.backend.device):
        if not blueprint.network.normalizes:
            return Contraction(fold(blueprint, constants), forms, aligned)
        from einfold.api.normalized import Normalized

        return Normalized(blueprint, forms, aligned, constants)
