"""CuPy's functions on traced values.

Its ufuncs hand a call to the operand. Its other functions have no such protocol, so while a trace
is open they are wrapped, and a call without a traced value goes to CuPy as before.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from inspect import isfunction
from threading import RLock
from types import ModuleType
from typing import Any

from einfold.program.tracer import Tracer, call, provided

_changing = RLock()
_open_traces: list[None] = []


def cupy_dispatching() -> AbstractContextManager[None]:
    cupy = sys.modules.get("cupy")
    return nullcontext() if cupy is None else _wrapped(cupy)


@contextmanager
def _wrapped(cupy: ModuleType) -> Iterator[None]:
    with _changing:
        for module, name, wrapper in () if _open_traces else _wrappers(cupy):
            setattr(module, name, wrapper)
        _open_traces.append(None)
    try:
        yield
    finally:
        with _changing:
            _open_traces.pop()
            for module, name, wrapper in () if _open_traces else _wrappers(cupy):
                setattr(module, name, wrapper.__wrapped__)


@cache
def _wrappers(cupy: ModuleType) -> list[tuple[ModuleType, str, Any]]:
    found = []
    for function in provided:
        module = cupy.linalg if getattr(function, "__module__", "") == "numpy.linalg" else cupy
        own = getattr(module, function.__name__, None)
        if isfunction(own) or (own is not None and function.__name__ == "matmul"):
            found.append((module, function.__name__, _wrapper(own, function)))
    return found


def _wrapper(own: Callable[..., Any], numpys: Any) -> Callable[..., Any]:
    @wraps(own, updated=())
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        if _is_traced((*arguments, *keywords.values())):
            return call(numpys, *arguments, **keywords)
        return own(*arguments, **keywords)

    return dispatch


def _is_traced(value: Any) -> bool:
    return type(value) is Tracer or (type(value) in (list, tuple) and any(map(_is_traced, value)))
