"""How a function that is traced for the server computes with the handles that it closes over."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, Self

from einfold.program.tracer import Tracer, as_tracer

is_tracing = ContextVar("is_tracing", default=False)


@contextmanager
def capturing_handles() -> Iterator[None]:
    token = is_tracing.set(True)
    try:
        yield
    finally:
        is_tracing.reset(token)


def _traced(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(self._tracer(), *others)


def _both_ways(function: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _traced(function), lambda self, other: function(other, self._tracer())


class Capturable:
    """Inside `capturing_handles` it acts as a traced constant, whose array is the object itself.
    Elsewhere any such use raises what `__array__` does."""

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    def captured(self) -> Self:
        """What a trace keeps of it."""
        if not is_tracing.get():
            self.__array__()
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        return getattr(ufunc, method)(*_with_tracers(operands), **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        given = _with_tracers(arguments)
        return self._tracer().__array_function__(function, types, given, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not is_tracing.get():
            raise AttributeError(f"a handle has no attribute {name!r}; download it with get")
        return getattr(self._tracer(), name)

    __getitem__ = _traced(operator.getitem)
    __neg__, __abs__, __invert__ = map(_traced, (operator.neg, operator.abs, operator.invert))
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)

    def __len__(self) -> int:
        return len(self._tracer())

    def __bool__(self) -> bool:
        return bool(self._tracer()) if is_tracing.get() else True

    def __iter__(self) -> Iterator[Tracer]:
        return iter(self._tracer())

    def _tracer(self) -> Tracer:
        return as_tracer(self.captured())


def _with_tracers(values: Any) -> list[Any]:
    return [each._tracer() if isinstance(each, Capturable) else each for each in values]
