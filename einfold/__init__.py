"""einfold plans and runs tensor contractions written as einsum equations."""

from einfold.api.compile import compile, plan
from einfold.api.contraction import Contraction
from einfold.api.einsum import einsum, tensordot, transpose
from einfold.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    EinfoldError,
    EquationError,
    OptionError,
    OutOfMemoryError,
    PathError,
    ShapeError,
)
from einfold.planner.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Contraction",
    "DTypeError",
    "DeviceError",
    "EinfoldError",
    "EquationError",
    "OptionError",
    "OutOfMemoryError",
    "PathError",
    "Plan",
    "ShapeError",
    "compile",
    "einsum",
    "plan",
    "tensordot",
    "transpose",
]
