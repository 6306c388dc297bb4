"""The functions that cannot hand a call to a traced value, and so are wrapped in their modules.

CuPy has no such protocol but for its ufuncs, so its functions are wrapped while any trace is open.
NumPy lacks one for `zeros`, `array` and their kin. Those are wrapped only to trace a function again
that has failed without, as one does that assigns a traced value to a slice of `numpy.zeros`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from inspect import isfunction
from threading import RLock
from traceback import walk_tb
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from einfold.errors import TraceError
from einfold.program.tracer import Tracer, call, provided

_Result = TypeVar("_Result")
_MAKERS: Any = (np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like)
_CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
_LIBRARIES = ("einfold", "numpy", "cupy")

_changing = RLock()
_open_traces: dict[ModuleType, int] = {}
_callers: ContextVar[frozenset[str]] = ContextVar("callers", default=frozenset())
"""The modules whose new arrays of floats are traced, in this thread."""


def with_wrappers(run: Callable[[], _Result]) -> _Result:
    """Run a function that is being traced. After a `TraceError` it runs again, if that error passed
    through a module whose new arrays were not traced yet."""
    callers = _callers.get()
    while True:
        token = _callers.set(callers)
        try:
            with _wrapping(sys.modules.get("cupy")), _wrapping(np if callers else None):
                return run()
        except (TraceError, ValueError) as error:  # NumPy raises its own in place of some.
            is_ours = isinstance(error, TraceError) or isinstance(error.__cause__, TraceError)
            if not is_ours or (found := _modules_in(error)) <= callers:
                raise
            callers |= found
        finally:
            _callers.reset(token)


def _modules_in(error: Exception) -> frozenset[str]:
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return frozenset(name for name in names if name.partition(".")[0] not in _LIBRARIES)


def _wrapping(library: ModuleType | None) -> AbstractContextManager[None]:
    return nullcontext() if library is None else _wrapped(library)


@contextmanager
def _wrapped(library: ModuleType) -> Iterator[None]:
    with _changing:
        for module, name, wrapper in () if _open_traces.get(library) else _wrappers(library):
            setattr(module, name, wrapper)
        _open_traces[library] = _open_traces.get(library, 0) + 1
    try:
        yield
    finally:
        with _changing:
            _open_traces[library] -= 1
            for module, name, wrapper in () if _open_traces[library] else _wrappers(library):
                setattr(module, name, wrapper.__wrapped__)


@cache
def _wrappers(library: ModuleType) -> list[tuple[ModuleType, str, Any]]:
    if library is np:
        return [(np, f.__name__, _wrapper(f, f)) for f in (*_MAKERS, *_CONVERTERS)]
    found = []
    for function in provided:
        for numpys, module in ((np, library), (np.linalg, library.linalg)):
            own: Any = getattr(module, name := function.__name__, None)
            is_plain = isfunction(own) or (own is not None and name == "matmul")
            if is_plain and getattr(numpys, name, None) is function:
                found.append((module, name, _wrapper(own, function)))
    return found


def _wrapper(own: Callable[..., Any], numpys: Any) -> Callable[..., Any]:
    """It leaves every call that has nothing to do with a trace to the library's `own` function."""

    @wraps(own, updated=())
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        is_chosen = sys._getframe(1).f_globals.get("__name__", "") in _callers.get()
        may_be_traced = is_chosen or own is not numpys or "like" in keywords
        if may_be_traced and _is_traced((*arguments, *keywords.values())):
            keywords.pop("like", None)
            return call(numpys, *arguments, **keywords)
        made = own(*arguments, **keywords)
        # Masks and indices stay as they are, since their values may decide a shape.
        if is_chosen and numpys in _MAKERS and made.dtype.kind in "fc":
            return call(numpys, *arguments, **keywords)
        return made

    return dispatch


def _is_traced(value: Any) -> bool:
    return type(value) is Tracer or (type(value) in (list, tuple) and any(map(_is_traced, value)))
