"""Fusion: steps that share kept labels run piece by piece, so their intermediates stay in cache."""

from collections.abc import Mapping
from typing import NamedTuple

from einfold.planner.cpu.machine import Machine
from einfold.planner.lowering import Problem
from einfold.planner.pairing import Pairing


class Cluster(NamedTuple):
    """Steps that run together. Only the last one's result outlives a piece."""

    pairings: tuple[Pairing, ...]
    cuts: Mapping[int, int]
    """How much of each cut label a piece covers: 1, except perhaps for the last."""


def clusters(problem: Problem, machine: Machine) -> list[Cluster]:
    return [Cluster((pairing,), {}) for pairing in problem.pairings]
