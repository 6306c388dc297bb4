"""One LLVM module under construction: its functions, its constants and its classes' fields."""

import ast
import inspect
import struct
from collections.abc import Callable
from functools import cache
from textwrap import dedent
from typing import Any, NamedTuple
from zlib import crc32

from einfold.native.compiler import support
from einfold.native.compiler.prelude import PRELUDE
from einfold.native.compiler.types import INT, CompileError, Type, list_of, record_fields


class Specialization(NamedTuple):
    """A function with the types that one of its callers needs."""

    function: Callable[..., Any]
    parameters: tuple[Type, ...]
    returns: Type
    variables: tuple[tuple[Any, Type], ...]
    """What its `TypeVar`s stand for."""


class Unit:
    def __init__(self, translate: Callable[["Unit", Specialization, str], str]) -> None:
        """`translate` gives the definition of a function under a name."""
        self._translate = translate
        self._names: dict[Specialization, str] = {}
        self._strings: dict[int, str] = {}
        self._constants: dict[str, str] = {}
        self._declared: dict[str, None] = {}
        self._attributes: dict[type, dict[str, Type]] = {}
        self.definitions = [PRELUDE]

    def text(self) -> str:
        constants = [f"{name} = private constant {data}" for data, name in self._constants.items()]
        return "\n".join([*self.definitions, *constants, *self._declared])

    def function(self, wanted: Specialization) -> str:
        """The name of a function, which is translated when it is first wanted."""
        if wanted not in self._names:
            self._names[wanted] = name = f'@"{wanted.function.__qualname__}.{len(self._names)}"'
            self.definitions.append(self._translate(self, wanted, name))
        return self._names[wanted]

    def declare(self, declaration: str) -> None:
        self._declared[f"declare {declaration}"] = None

    def fields(self, owner: Type) -> dict[str, Type]:
        """A class's attributes get their types as its `__init__` is translated."""
        if owner.is_record:
            return record_fields(owner.named)
        return self._attributes.setdefault(owner.named, {})

    def constant(self, value: Any, kind: Type) -> str:
        """A Python value as an LLVM constant."""
        if value is None:
            return "null"
        if kind.kind == "int":
            if not -(2**63) <= value < 2**63:
                raise CompileError(f"{value} does not fit a word")
            return str(int(value))
        if kind.kind == "float":
            return f"0x{struct.pack('>d', value).hex()}"
        if kind.kind == "str":
            return str(self._number(value))
        if kind.kind == "list":
            return self._data(self._list_head(value, kind.parts[0]))
        if kind.kind == "dict":
            keys: list[int] = []
            index: list[int] = []
            for key in value:
                support.add_key(keys, index, int(self.constant(key, kind.parts[0])))
            lists = (keys, INT), (list(value.values()), kind.parts[1]), (index, INT)
            heads = [word for each in lists for word in self._list_head(*each)]
            return self._data([*heads, f"i64 {support.NOT_SMALL}"])
        parts = kind.parts or tuple(record_fields(kind.named).values())
        return self._data([self._word(*each) for each in zip(value, parts, strict=True)])

    def _number(self, text: str) -> int:
        number = crc32(text.encode())
        if self._strings.setdefault(number, text) != text:
            raise CompileError(f"{text!r} and {self._strings[number]!r} have the same checksum")
        return number

    def _list_head(self, items: Any, item: Type) -> list[str]:
        data = self._data([self._word(each, item) for each in items])
        return [f"i64 {len(items)}", f"i64 {len(items)}", f"{list_of(item).llvm} {data}"]

    def _word(self, value: Any, kind: Type) -> str:
        return f"{kind.llvm} {self.constant(value, kind)}"

    def _data(self, words: list[str]) -> str:
        data = f"{{{', '.join(word.split()[0] for word in words)}}} {{{', '.join(words)}}}"
        return self._constants.setdefault(data, f"@constant.{len(self._constants)}")


@cache
def syntax_of(function: Callable[..., Any]) -> ast.FunctionDef:
    lines, first = inspect.getsourcelines(function)
    (definition,) = ast.increment_lineno(ast.parse(dedent("".join(lines))), first - 1).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def attribute_count(owner: Any) -> int:
    """How many attributes a class's `__init__` sets."""
    nodes = ast.walk(syntax_of(owner.__init__))
    return len({n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store})
