"""A compiler from a subset of Python to LLVM, so that a planning rule is written once and runs
at two speeds. Compiled code gives what the interpreter gives, or gives up.

The subset has:

- `int` and `bool` as 64-bit words, `float`, `None`, and `str` constants that are compared for
  equality;
- lists, tuples, dicts with `int` or `str` keys and no deletion, `NamedTuple`s, and classes whose
  `__init__` sets every attribute;
- functions, methods and properties with annotations, which may have `TypeVar`s;
- `if`, `for`, `while`, comprehensions, and the functions and methods in `calls.py`, with
  `heappush`, `heappop` and `release_gil` among them;
- module-level constants, which are read when the code is compiled.

A variable keeps one type. There are no generators, closures, sets or exception handlers, and a
`lambda` can only be a `key`. Anything else is a `CompileError` that names the line.

The code gives up where Python would raise or need a wider integer, and the caller then runs the
interpreter. Its memory comes from an arena that is freed when the outermost call returns. An `int`
that is used as a `float` is converted at once, so it should be under 2**53.
"""
