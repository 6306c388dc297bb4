"""einfold plans and runs tensor contractions written as einsum equations."""

from typing import TYPE_CHECKING

from einfold.api.compile import compile, plan
from einfold.api.contraction import Contraction
from einfold.api.einsum import einsum, tensordot, transpose
from einfold.errors import (
    AccessError,
    ArgumentError,
    DeadlineError,
    DeviceError,
    DTypeError,
    EinfoldError,
    EquationError,
    JobError,
    LimitError,
    NetworkError,
    NotFoundError,
    OptionError,
    OutOfMemoryError,
    OverloadError,
    PathError,
    RequestError,
    ServiceError,
    ShapeError,
    StorageError,
)
from einfold.planner.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "AccessError",
    "ArgumentError",
    "AsyncClient",
    "Client",
    "Contraction",
    "DTypeError",
    "DeadlineError",
    "DeviceError",
    "EinfoldError",
    "EquationError",
    "JobError",
    "LimitError",
    "NetworkError",
    "NotFoundError",
    "OptionError",
    "OutOfMemoryError",
    "OverloadError",
    "PathError",
    "Plan",
    "RequestError",
    "ServiceError",
    "ShapeError",
    "StorageError",
    "compile",
    "einsum",
    "plan",
    "tensordot",
    "transpose",
]

if TYPE_CHECKING:
    from einfold.client.clients import AsyncClient, Client
else:

    def __getattr__(name):
        # The clients bring in httpx and rich, which a local call should not wait for.
        if name not in ("AsyncClient", "Client"):
            raise AttributeError(f"module 'einfold' has no attribute {name!r}")
        from einfold.client import clients

        return getattr(clients, name)
