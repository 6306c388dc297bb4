"""How a public function lets `torch.compile` record it, without importing PyTorch.

The function starts with `if is_traced(): return record(...)`. Only Dynamo ever runs the imports
here, and it could not read `with loading()`.
"""

from collections.abc import Callable
from typing import Any


def is_traced() -> bool:
    """Whether Dynamo is reading the caller, in place of the interpreter's running it."""
    return False


# Dynamo reads this function in place of that one. Looking for PyTorch in `sys.modules` would be
# slower, and would make Dynamo walk that dict while other threads may be importing.
is_traced._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def record(name: str, *arguments: Any, **keywords: Any) -> Any:
    """Put a call of the function that has this name in the `registry` into the graph."""
    from einfold.adapters.torch import graphs

    return graphs.call(name, arguments, keywords)


def outside_graph(function: Callable[..., Any]) -> Any:
    """The function as one that Dynamo does not read. A call of it breaks the graph."""
    import torch

    return torch.compiler.disable(function)
