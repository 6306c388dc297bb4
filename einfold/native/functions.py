"""Functions of the subset in `compiler`, which run as machine code once this machine has it."""

from collections.abc import Callable
from importlib import import_module
from math import inf
from time import perf_counter
from typing import Any, Generic, TypeVar, TypeVarTuple

from einfold.lazy import loading
from einfold.native.deferred import Deferred
from einfold.native.store import ObjectFile

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
# About what a build takes. If none has arrived after this much interpreting, none is coming.
_SECONDS_WORTH_A_BUILD = 10.0


def _not_linked(*arguments: Any) -> Any:
    return NotImplemented


class compiled(Generic[*_Arguments, _Result]):
    """The decorator. The first call on a machine starts a build in the background, and until that
    is done the interpreter gives the same answers. A module's functions are built together.

    The function must not change its arguments, and must return its sequences as tuples.
    """

    def __init__(self, function: Callable[[*_Arguments], _Result]) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.machine_code: Callable[..., Any] = _not_linked
        """It returns `NotImplemented` for whatever the interpreter must do."""
        self._module = _modules.setdefault(function.__module__, _Module(function.__module__))
        self._module.functions.append(self)

    def __call__(self, *arguments: *_Arguments) -> _Result:
        result: _Result = self.machine_code(*arguments)
        if result is not NotImplemented:
            return result
        if not self.is_linked and self._module.request():
            return self(*arguments)
        began = perf_counter()
        result = self.__wrapped__(*arguments)
        self._module.interpreted_seconds += perf_counter() - began
        return result

    @property
    def is_linked(self) -> bool:
        return self.machine_code is not _not_linked

    def wait(self, seconds: float = inf) -> bool:
        """Get the machine code now, ahead of work that would take the interpreter too long.
        Returns whether it came in time."""
        return self._module.code.wait_at_most(seconds)

    def then_build(self, module: str) -> None:
        """On a machine that lacks this code, have another module's built after it, so that it is
        there when it is first needed. That module is not imported."""
        self._module.code.successor = _object_file(module)


def compiled_by_name(module: str, name: str) -> compiled[*tuple[Any, ...], Any]:
    """A plain function that is in its module's `__all__`, as `compiled` would make it. The module
    is imported only if the interpreter needs it, which shortens start-up."""

    def source(*arguments: Any) -> Any:
        with loading():
            function = getattr(import_module(module), name)
        return function(*arguments)

    source.__module__, source.__name__ = module, name
    return compiled(source)


def _object_file(module: str) -> ObjectFile:
    return ObjectFile("einfold.native.compiler.build", (module,))


class _Module:
    def __init__(self, name: str) -> None:
        self.code = Deferred(_object_file(name), self._link)
        self.functions: list[compiled[*tuple[Any, ...], Any]] = []
        self.interpreted_seconds = 0.0

    def request(self) -> bool:
        if self.interpreted_seconds > _SECONDS_WORTH_A_BUILD:
            self.code.wait()
        return self.code.request()

    def _link(self, code: bytes) -> None:
        with loading():
            from einfold.native.library import LinkedCode

            library = LinkedCode(code)
            for each in self.functions:
                each.machine_code = library.built_in(each.__wrapped__.__name__)


_modules: dict[str, _Module] = {}


def functions_of(module: str) -> list[Callable[..., Any]]:
    """The plain functions that are built together: those in `__all__`, or else those decorated."""
    with loading():
        source = import_module(module)
    if hasattr(source, "__all__"):
        return [getattr(source, name) for name in source.__all__]
    return [each.__wrapped__ for each in _modules[module].functions]
