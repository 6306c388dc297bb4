"""The types of compiled values, and how annotations name them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints


class CompileError(Exception):
    """The source is not in the subset."""


class Type(NamedTuple):
    kind: str
    """`"list"` also stands for a tuple of any length, and `"tuple"` for one of a fixed length."""
    parts: tuple["Type", ...] = ()
    named: Any = None
    """The class of an object, or a `TypeVar`."""

    @property
    def llvm(self) -> str:
        return {"int": "i64", "str": "i64", "float": "double"}.get(self.kind, "ptr")

    @property
    def is_record(self) -> bool:
        """Whether this is a `NamedTuple`."""
        return self.kind == "object" and issubclass(self.named, tuple)

    def __str__(self) -> str:
        parts = f"[{', '.join(map(str, self.parts))}]" if self.parts else ""
        return getattr(self.named, "__name__", "") or self.kind + parts


INT, FLOAT, STR, NONE, BYTES = map(Type, ("int", "float", "str", "None", "bytes"))
NOTHING = Type("nothing")
"""The type of the items of an empty display."""
_SIMPLE = {int: INT, bool: INT, float: FLOAT, str: STR, bytes: BYTES, None: NONE, NoneType: NONE}


def list_of(item: Type) -> Type:
    return Type("list", (item,))


def type_of(annotation: Any) -> Type:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        present = [type_of(each) for each in arguments if each is not NoneType]
        if len(present) == 1 and present[0].llvm == "ptr":
            return present[0]
        if len(present) == len(arguments):  # The function is compiled for each kind of argument.
            return Type("variable", (), annotation)
    elif origin in (list, Sequence, Iterable, Collection) or arguments[1:] == (...,):
        return list_of(type_of(arguments[0]))
    elif origin is tuple:
        return Type("tuple", tuple(map(type_of, arguments)))
    elif origin in (dict, Mapping):
        return Type("dict", tuple(map(type_of, arguments)))
    elif annotation in _SIMPLE:
        return _SIMPLE[annotation]
    elif isinstance(annotation, TypeVar):
        return Type("variable", (), annotation)
    elif isinstance(annotation, type):
        return Type("object", (), annotation)
    raise CompileError(f"{annotation} is not a type of the subset")


@cache
def record_fields(record: type) -> dict[str, Type]:
    return {name: type_of(hint) for name, hint in get_type_hints(record).items()}


def type_of_constant(value: Any) -> Type:
    if type(value) in _SIMPLE:
        return _SIMPLE[type(value)]
    if type(value) is tuple and value:
        return Type("tuple", tuple(map(type_of_constant, value)))
    if type(value) in (list, tuple):
        return list_of(common(map(type_of_constant, value)))
    if type(value) is dict:
        parts = (common(map(type_of_constant, each)) for each in (value, value.values()))
        return Type("dict", tuple(parts))
    if isinstance(value, tuple):
        return Type("object", (), type(value))
    raise CompileError(f"a {type(value).__name__} cannot be a constant")


def common(types: Iterable[Type]) -> Type:
    """The type that can hold a value of any of these."""
    found = NOTHING
    for each in types:
        found = _join(found, each)
    return found


def _join(a: Type, b: Type) -> Type:
    for first, second in ((a, b), (b, a)):
        if first in (second, NOTHING) or (first == NONE and second.llvm == "ptr"):
            return second
        if (first, second) == (INT, FLOAT):
            return FLOAT
        if first.kind == "tuple" and second.kind == "list":
            return list_of(common((*first.parts, *second.parts)))
    if a.kind != b.kind or not a.parts:
        raise CompileError(f"{a} and {b} have no common type")
    if len(a.parts) != len(b.parts):
        return list_of(common((*a.parts, *b.parts)))
    return Type(a.kind, tuple(map(_join, a.parts, b.parts)))


def bind_variables(pattern: Type, given: Type, bound: dict[Any, Type]) -> None:
    """Note what each `TypeVar` in a parameter's type stands for in an argument's."""
    if pattern.kind == "variable":
        bound[pattern.named] = _join(bound.get(pattern.named, NOTHING), given)
    elif pattern.kind == "list" and given.parts:
        bind_variables(pattern.parts[0], common(given.parts), bound)
    else:
        for part, given_part in zip(pattern.parts, given.parts):
            bind_variables(part, given_part, bound)


def substitute(pattern: Type, bound: Mapping[Any, Type]) -> Type:
    if pattern.kind == "variable":
        return bound[pattern.named]
    return pattern._replace(parts=tuple(substitute(part, bound) for part in pattern.parts))
