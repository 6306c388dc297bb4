"""How a public function lets `torch.compile` record it, without importing PyTorch.

The function starts with `if DYNAMO in modules and is_traced(): return record(...)`. The first test
spares a small call the time of the second.
"""

from collections.abc import Callable
from sys import modules
from typing import Any

DYNAMO = "torch._dynamo"


def is_traced() -> bool:
    """Whether Dynamo is reading this code, in place of the interpreter's running it."""
    return modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]


def outside_graph(function: Callable[..., Any]) -> Any:
    """The function as one that Dynamo does not read. A call of it breaks the graph."""
    return modules["torch"].compiler.disable(function)


def record(name: str, *arguments: Any, **keywords: Any) -> Any:
    """Put a call of the function that has this name in the `registry` into the graph."""
    from einfold.adapters.torch import graphs  # Dynamo could not read `with loading()`.

    return graphs.call(name, arguments, keywords)
