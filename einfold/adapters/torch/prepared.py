"""What is worked out for a call on tensors, kept for later calls with the same signature."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, proxy

from einfold.adapters.torch.state import signature
from einfold.cache import MIB, Cache, on_release
from einfold.engine.compiled import Compiled
from einfold.engine.template import Template

_Value = TypeVar("_Value")

Evaluator = Callable[[Sequence[Any]], Any]
"""From the tensors of a call to its result."""

_MOST_BYTES, _MOST_OWN_BYTES = 64 * MIB, 4 * MIB
_OPERAND_BYTES = 2048


class Prepared(Generic[_Value]):
    """`prepare(template, tensors, *state)`, cached. Its value must not refer to the tensors, and
    may have `nbytes` if it is large.

    Nothing is kept for tensors that are being traced, whose sizes may be symbols."""

    def __init__(self, prepare: Callable[..., _Value]) -> None:
        self._prepare = prepare
        self._shared: Cache[Hashable, tuple[_Value]] = Cache(_MOST_BYTES)
        self._own: WeakKeyDictionary[Template, Cache[Hashable, tuple[_Value]]] = WeakKeyDictionary()
        on_release(self._shared.clear)

    def get(self, template: Template, tensors: Sequence[Any], *state: Hashable) -> _Value:
        forms = signature(tensors)
        if entry := self._shared.get((template, forms, state)):
            return entry[0]
        if forms is None or template.options.is_watched:
            return self._prepare(template, tensors, *state)
        cache, key = self._shared, (template, forms, state)
        if isinstance(template, Compiled):  # Its constants must go when its owner drops it.
            cache = self._own.get(template) or self._own.setdefault(
                template, Cache(_MOST_OWN_BYTES)
            )
            if entry := cache.get((forms, state)):
                return entry[0]
            key, template = (forms, state), proxy(template)  # type: ignore[assignment]
        value = self._prepare(template, tensors, *state)
        nbytes = _OPERAND_BYTES * len(tensors) + getattr(value, "nbytes", 0)
        return cache.put(key, (value,), nbytes)[0]
