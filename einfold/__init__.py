"""einfold plans and runs tensor contractions written as einsum equations."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from einfold.api.axes import tensordot, transpose
from einfold.api.einsum import einsum
from einfold.api.memory import release_memory
from einfold.errors import (
    AccessError,
    ArgumentError,
    AxisError,
    DeadlineError,
    DeviceError,
    DTypeError,
    EinfoldError,
    EquationError,
    IndexingError,
    JobError,
    LimitError,
    NetworkError,
    NotFoundError,
    OptionError,
    OutOfMemoryError,
    OverloadError,
    PathError,
    ProgramError,
    RequestError,
    ServiceError,
    ShapeError,
    StorageError,
    TraceError,
)
from einfold.lazy import loading
from einfold.planner.plan import Plan

__version__ = "0.2.0"

__all__ = [
    "AccessError",
    "ArgumentError",
    "AsyncClient",
    "AxisError",
    "Client",
    "Contraction",
    "DTypeError",
    "DeadlineError",
    "DeviceError",
    "EinfoldError",
    "EquationError",
    "IndexingError",
    "JobError",
    "LimitError",
    "NetworkError",
    "NotFoundError",
    "Optimizer",
    "OptionError",
    "OutOfMemoryError",
    "OverloadError",
    "PathError",
    "Plan",
    "Program",
    "ProgramError",
    "Quantized",
    "RequestError",
    "ServiceError",
    "ShapeError",
    "StorageError",
    "TraceError",
    "compile",
    "concatenate",
    "custom_rules",
    "einsum",
    "grad",
    "jit",
    "jvp",
    "plan",
    "put_along_axis",
    "quantize",
    "release_memory",
    "scaled_einsum",
    "scatter_add",
    "split",
    "stack",
    "stop_gradient",
    "take",
    "take_along_axis",
    "tensordot",
    "transpose",
    "value_and_grad",
    "vjp",
    "vmap",
]

# A plain einsum should wait neither for the rules of programs, nor for httpx and rich.
_LAZY = {
    "api.compile": "compile plan",
    "api.contraction": "Contraction",
    "api.indexing": "concatenate put_along_axis scatter_add split stack take take_along_axis",
    "api.jit": "jit",
    "api.optimizer": "Optimizer",
    "api.program": "Program",
    "api.quantize": "Quantized quantize",
    "api.scaled": "scaled_einsum",
    "api.transforms": "custom_rules grad jvp stop_gradient value_and_grad vjp vmap",
    "client.clients": "AsyncClient Client",
}

if TYPE_CHECKING:
    from einfold.api.compile import compile, plan
    from einfold.api.contraction import Contraction
    from einfold.api.indexing import (
        concatenate,
        put_along_axis,
        scatter_add,
        split,
        stack,
        take,
        take_along_axis,
    )
    from einfold.api.jit import jit
    from einfold.api.optimizer import Optimizer
    from einfold.api.program import Program
    from einfold.api.quantize import Quantized, quantize
    from einfold.api.scaled import scaled_einsum
    from einfold.api.transforms import (
        custom_rules,
        grad,
        jvp,
        stop_gradient,
        value_and_grad,
        vjp,
        vmap,
    )
    from einfold.client.clients import AsyncClient, Client
else:

    def _load(module):
        with loading():
            return import_module(f"einfold.{module}")

    def __getattr__(name):
        for module, names in _LAZY.items():
            if name in names.split():
                globals()[name] = getattr(_load(module), name)
                return globals()[name]
        if name == "integrations":
            return _load("integrations")
        if name in ("abs", "array", "log10", "max") and "autoray" in sys.modules:
            return getattr(_load("integrations._autoray"), name)
        raise AttributeError(f"module 'einfold' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
