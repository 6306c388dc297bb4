"""Work that waits for its first use, and is safe if another thread forks meanwhile."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Condition, get_ident
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class lazy(Generic[_Value]):
    """`functools.cached_property` without its lock. In Python 3.11 all instances share that lock,
    so a child forked while another thread holds it would wait for ever."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class _Loaders:
    """The threads that are loading something. Any number may, and a fork waits until none is."""

    def __init__(self) -> None:
        self.threads: list[int] = []
        self.changed = Condition()

    def before_fork(self) -> None:
        self.changed.acquire()
        self.changed.wait_for(lambda: set(self.threads) <= {get_ident()})


_loaders = _Loaders()
os.register_at_fork(
    before=_loaders.before_fork,
    after_in_parent=_loaders.changed.release,
    after_in_child=_loaders.changed.release,
)


@contextmanager
def loading() -> Iterator[None]:
    """Goes around every import inside a function. A child that is forked during another thread's
    import inherits that module's lock without the thread, and would wait for it for ever."""
    with _loaders.changed:
        _loaders.threads.append(get_ident())
    try:
        yield
    finally:
        with _loaders.changed:
            _loaders.threads.remove(get_ident())
            _loaders.changed.notify_all()
