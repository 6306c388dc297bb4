"""Caches that are bounded by bytes, since one entry can be a million times as large as another."""

import os
from collections import deque
from collections.abc import Callable, Hashable
from functools import wraps
from threading import RLock
from typing import Any, Generic, ParamSpec, TypeVar

MIB = 2**20

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")
_Arguments = ParamSpec("_Arguments")

_ENTRY_BYTES = 256  # What the cache itself takes for an entry.
_releases: list[Callable[[], None]] = []
_changing = RLock()
# A child must inherit neither a half-changed cache nor the lock of a thread that it lacks.
os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_changing.release
)


class Cache(Generic[_Key, _Value]):
    """A mapping that forgets its oldest entries once they take more than `max_bytes` together.

    The newest entry always stays. `get` is a plain dictionary lookup, so a hit does not make an
    entry younger: one that is still in use is made again, and then is the newest.
    """

    def __init__(self, max_bytes: int, on_evict: Callable[[_Key], None] | None = None) -> None:
        self._max_bytes, self._on_evict = max_bytes, on_evict
        self._values: dict[_Key, _Value] = {}
        self._oldest_first: deque[tuple[_Key, int]] = deque()
        self._bytes = 0
        self.get: Callable[[_Key], _Value | None] = self._values.get

    def put(self, key: _Key, value: _Value, nbytes: int) -> _Value:
        """Keep a value that takes about `nbytes` with its key. Returns the value that is kept,
        which is another thread's if that came first."""
        with _changing:
            kept = self._values.setdefault(key, value)
            if len(self._values) > len(self._oldest_first):
                self._oldest_first.append((key, nbytes + _ENTRY_BYTES))
                self._bytes += nbytes + _ENTRY_BYTES
        if self._bytes > self._max_bytes:
            self._evict(self._max_bytes, 1)
        return kept

    def clear(self) -> None:
        self._evict(0, 0)

    def _evict(self, max_bytes: int, spared: int) -> None:
        evicted = {}  # Freed outside the lock, because freeing device memory can take long.
        with _changing:
            while self._bytes > max_bytes and len(self._oldest_first) > spared:
                key, nbytes = self._oldest_first.popleft()
                evicted[key] = self._values.pop(key)
                self._bytes -= nbytes
        for key in evicted if self._on_evict else ():
            self._on_evict(key)  # type: ignore[misc]


def cached(
    max_bytes: int, weigh: Callable[..., int]
) -> Callable[[Callable[_Arguments, _Value]], Callable[_Arguments, _Value]]:
    """Cache a function of positional arguments, until `release_all`. `weigh(value, *arguments)`
    estimates the bytes of an entry. The function itself is `__wrapped__`."""

    def decorate(function: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
        cache: Cache[Hashable, tuple[_Value]] = Cache(max_bytes)
        on_release(cache.clear)

        @wraps(function)
        def lookup(*arguments: Any) -> _Value:
            if (entry := cache.get(arguments)) is None:
                value = function(*arguments)  # type: ignore[call-arg]
                entry = cache.put(arguments, (value,), weigh(value, *arguments))
            return entry[0]

        return lookup  # type: ignore[return-value]

    return decorate


def on_release(release: Callable[[], None]) -> None:
    """Have `release_all` call this. It is kept for the life of the process."""
    _releases.append(release)


def release_all() -> None:
    """Empty every registered cache and pool."""
    # Twice, since emptying one cache can hand memory back to a pool that was emptied before it.
    for release in _releases * 2:
        release()
