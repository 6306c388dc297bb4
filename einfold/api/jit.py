"""A function that is traced and compiled once, and then runs as one graph."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from einfold.adapters.jit import JitCache
from einfold.api.program import Program
from einfold.program.checks import integers
from einfold.program.recording import read_defaults, require_function


def jit(fn: Callable[..., Any], static_argnums: Any = (), **options: Any) -> Callable[..., Any]:
    """`fn`, traced once for each structure, shapes and dtypes of its arguments.

    Arrays that it captures are constants, with the values that they had then. The arguments at
    `static_argnums` reach `fn` as they are, and each new value of them traces it again. The options
    are a `Program`'s. The new function's `trace(*arguments)` gives the `Program` that such a call
    runs, which says what it costs.
    """
    require_function(fn)
    cache = JitCache(fn, integers(static_argnums, "static_argnums"), read_defaults(options))

    @wraps(fn, ("__name__", "__doc__"), ())
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        if not keywords:
            for fast_path, finish in cache.fast_paths:
                if (outputs := fast_path(arguments)) is not None:
                    return finish(outputs)
        return cache.call(arguments, keywords)

    def trace(*arguments: Any, **keywords: Any) -> Program:
        function, others, _ = cache.split(arguments, keywords)
        return Program.trace(function, *others, **options)

    compiled.trace = trace  # type: ignore[attr-defined]
    return compiled
