"""What `torch.compile` traces in place of one of einfold's functions.

Dynamo puts the call in its graph unread. The later stages run it on tensors without memory, and
record what it does with them: PyTorch's own operations, and those of `library`.
"""

from typing import Any

import numpy as np
import torch

from einfold.adapters.registry import functions
from einfold.adapters.torch import library  # noqa: F401  It registers the operations.

_CONSTANTS = (torch.dtype, str, bytes, int, float, complex, type(None), type(...))
_IN_A_GRAPH = (torch.Tensor, np.ndarray, *_CONSTANTS)  # Dynamo makes a tensor of an array.


def call(name: str, arguments: Any, keywords: Any) -> Any:
    """A call with no tensor, or with an object that a graph cannot hold, breaks the graph."""
    members = _members((arguments, keywords))
    has_tensor = any(isinstance(x, torch.Tensor) for x in members)
    if has_tensor and all(isinstance(x, _IN_A_GRAPH) for x in members):
        return _in_graph(name, *arguments, **keywords)
    return torch.compiler.disable(_by_name)(name, *arguments, **keywords)


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return _members(list(value.items()))
    if isinstance(value, (list, tuple)):
        return [member for each in value for member in _members(each)]
    return [value]


def _by_name(name: str, *arguments: Any, **keywords: Any) -> Any:
    return functions[name](*arguments, **keywords)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(name: str, *arguments: Any, **keywords: Any) -> Any:
    operands = [_unfrozen(x) if isinstance(x, list | tuple) else x for x in arguments]
    options = {key: _unfrozen(value) for key, value in keywords.items()}
    return _by_name(name, *operands, **options)


def _unfrozen(value: Any) -> Any:
    """A graph has its own classes of list and dict, and may have made a symbol of a number."""
    if isinstance(value, dict):
        return {key: _unfrozen(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_unfrozen, value))
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value
