"""Python's operators on compiled values: conversion, arithmetic, comparison, items and calls."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from einfold.native.compiler import support
from einfold.native.compiler.frame import FIELD, ITEM, Frame, Value, integer, unstored
from einfold.native.compiler.types import (
    FLOAT,
    INT,
    NONE,
    NOTHING,
    STR,
    CompileError,
    Type,
    bind_variables,
    common,
    list_of,
    substitute,
    type_of,
    type_of_constant,
)
from einfold.native.compiler.unit import Specialization

_CHECKED = {ast.Add: "sadd", ast.Sub: "ssub", ast.Mult: "smul"}
_BITWISE = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_IN_PRELUDE = {
    ast.FloorDiv: "@floor_divide",
    ast.Mod: "@modulo",
    ast.LShift: "@shift_left",
    ast.RShift: "@shift_right",
}
_ON_FLOATS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_PREDICATES = {"==": "eq", "<": "lt", "<=": "le"}


class Source(NamedTuple):
    """Something to loop over. Both functions emit code."""

    length: Callable[[], str]
    at: Callable[[str], Value]


class Operators(Frame):
    def constant(self, value: Any) -> Value:
        kind = type_of_constant(value)
        return Value(kind, self.unit.constant(value, kind))

    def convert(self, value: Value, wanted: Type) -> Value:
        given = value.type
        if _has_layout_of(given, wanted) and value.code:
            return Value(wanted, value.code)
        if (given, wanted) == (INT, FLOAT):
            return Value(FLOAT, self.emit(f"sitofp {value} to double"))
        if (given.kind == "tuple" or given.is_record) and wanted.kind == "list":
            return self.list_from(self.unpack(value), wanted.parts[0])
        if given.kind == wanted.kind == "tuple" and len(given.parts) == len(wanted.parts):
            return unstored(list(map(self.convert, self.unpack(value), wanted.parts)))
        raise CompileError(f"a {given} is not a {wanted}")

    def list_from(self, items: Sequence[Value], item: Type) -> Value:
        made = self.new_list(item, len(items))
        for each in items:
            self.append(made, self.convert(each, item), has_room=True)
        return made

    def as_list(self, value: Value) -> Value:
        return self.convert(value, list_of(common(value.type.parts)))

    def unpack(self, value: Value, count: int | None = None) -> list[Value]:
        """The parts of a tuple or a record, or the items of a list that must have `count`."""
        kinds = tuple(self.unit.fields(value.type).values()) if value.type.is_record else ()
        if value.type.kind == "list" and count is not None:
            self.require(self.emit(f"icmp eq i64 {self.length(value)}, {count}"))
            return [self.source(value).at(str(position)) for position in range(count)]
        kinds = value.type.parts if value.type.kind == "tuple" else kinds
        if not kinds or count not in (None, len(kinds)):
            raise CompileError(f"a {value.type} cannot be unpacked like this")
        return list(value.parts) or [
            self.load(kind, self.word(value.code, position)) for position, kind in enumerate(kinds)
        ]

    def source(self, value: Value) -> Source:
        if value.type.kind == "dict":
            return self.source(self.dict_lists(value)[0])
        if value.type.kind not in ("list", "tuple"):
            raise CompileError(f"a {value.type} has no items")
        item, length = common(value.type.parts), len(value.type.parts)
        if value.type.kind == "list":
            return Source(lambda: self.length(value), lambda at: self.load_item(item, value, at))
        fields = self.stored(self.convert(value, Type("tuple", (item,) * length)))
        return Source(lambda: str(length), lambda at: self.load(item, self.word(fields.code, at)))

    def choose(self, truth: str, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
        """A conditional expression."""
        otherwise, after = self.new_block(), self.new_block()
        self.go_on_if(truth, otherwise)
        ends = [(yes(), self.block)]
        self.block = otherwise
        ends.append((no(), self.block))
        kind, arrivals = common(value.type for value, _ in ends), []
        for value, self.block in ends:
            arrivals.append(f"[{self.stored(self.convert(value, kind)).code}, {self.block.name}]")
            self.jump(after, after)
        return Value(kind, self.emit(f"phi {kind.llvm} {', '.join(arrivals)}"))

    def boolean(self, truth: str) -> Value:
        return integer(self.emit(f"zext i1 {truth} to i64"))

    def negation(self, truth: str) -> str:
        return self.emit(f"xor i1 {truth}, true")

    def either(self, truth: str, yes: Callable[[], str], no: Callable[[], str]) -> str:
        """`choose` between two truths."""
        return self.truth(
            self.choose(truth, lambda: self.boolean(yes()), lambda: self.boolean(no()))
        )

    def truth(self, value: Value) -> str:
        if value.type == INT:
            return self.emit(f"icmp ne {value}, 0")
        if value.type == FLOAT:
            return self.emit(f"fcmp une {value}, 0.0")
        if value.type == STR:
            raise CompileError("a str has no truth value")
        is_there = self.emit(f"icmp ne {self.stored(value)}, null")
        if value.type.kind not in ("list", "dict"):
            return is_there
        return self.either(is_there, lambda: self.truth(integer(self.length(value))), lambda: "0")

    def arithmetic(self, operator: type, a: Value, b: Value) -> Value:
        if a.type == b.type == INT:
            if operator in _CHECKED:
                intrinsic = f"@llvm.{_CHECKED[operator]}.with.overflow.i64"
                outcome = self.emit(f"call {{i64, i1}} {intrinsic}({a}, {b})")
                return self.runtime(INT, "@exact", f"{{i64, i1}} {outcome}")
            if operator in _BITWISE:
                return integer(self.emit(f"{_BITWISE[operator]} {a}, {b.code}"))
            if operator in _IN_PRELUDE:
                return self.runtime(INT, _IN_PRELUDE[operator], a, b)
        if {a.type, b.type} <= {INT, FLOAT} and operator in _ON_FLOATS:
            a, b = self.convert(a, FLOAT), self.convert(b, FLOAT)
            if operator is ast.Div:
                self.require(self.truth(b))
            return Value(FLOAT, self.emit(f"{_ON_FLOATS[operator]} {a}, {b.code}"))
        if operator is ast.Pow and FLOAT in (a.type, b.type):
            return self.math("pow", a, b)
        if operator is ast.Mult and b.type == INT:
            return self.runtime(self.as_list(a).type, "@repeat", self.as_list(a), b)
        if operator is ast.Add:
            return self.joined([self.as_list(a), self.as_list(b)])
        raise CompileError(f"{operator.__name__} does not apply to a {a.type} and a {b.type}")

    def math(self, name: str, *arguments: Value) -> Value:
        """Call the C library's function, as Python does. LLVM may not replace it by another."""
        self.unit.declare(f"double @{name}({', '.join(['double'] * len(arguments))})")
        listed = ", ".join(str(self.convert(each, FLOAT)) for each in arguments)
        result = Value(FLOAT, self.emit(f"call double @{name}({listed}) nobuiltin"))
        self.require_below(result, float("inf"))
        return result

    def require_below(self, number: Value, bound: float) -> None:
        size = self.emit(f"call double @llvm.fabs.f64({number})")
        self.require(self.emit(f"fcmp olt double {size}, {self.constant(bound).code}"))

    def joined(self, lists: Sequence[Value]) -> Value:
        total = integer(0)
        for each in lists:
            total = self.arithmetic(ast.Add, total, integer(self.length(each)))
        made = self.new_list(common(each.type.parts[0] for each in lists), total.code)
        for each in lists:
            self.extend(made, each)
        return made

    def extend(self, items: Value, more: Value) -> Value:
        if more.type.kind == "list":
            return self.runtime(NONE, "@extend", items, self.convert(more, items.type))
        parts = [self.stored(self.convert(each, items.type.parts[0])) for each in self.unpack(more)]
        start = self.runtime(NONE, "@lengthen", items, integer(len(parts)))
        for position, part in enumerate(parts):
            self.store(self.word(start.code, position), part, ITEM)
        return self.constant(None)

    def compare(self, relation: str, a: Value, b: Value) -> str:
        """`relation` is `"=="`, `"<"` or `"<="`. Only a record may be None, and only for `"=="`."""
        kind = common([a.type, b.type])
        a, b, predicate = self.convert(a, kind), self.convert(b, kind), _PREDICATES[relation]
        if kind == FLOAT:
            return self.emit(f"fcmp o{predicate} {a}, {b.code}")
        if kind == INT or (kind == STR and relation == "=="):
            return self.emit(f"icmp {'s' * (relation != '==')}{predicate} {a}, {b.code}")
        if kind.kind == "list" and relation == "==":
            return self.truth(self.invoke(support.are_equal, [a, b]))
        if kind.is_record and relation == "==":
            return self.either(
                self.emit(f"and i1 {self.truth(a)}, {self.truth(b)}"),
                lambda: self._compare_parts(relation, self.unpack(a), self.unpack(b)),
                lambda: self.emit(f"icmp eq i1 {self.truth(a)}, {self.truth(b)}"),
            )
        return self._compare_parts(relation, self.unpack(a), self.unpack(b))

    def _compare_parts(self, relation: str, a: list[Value], b: list[Value]) -> str:
        if len(a) == 1:
            return self.compare(relation, a[0], b[0])
        return self.either(
            self.compare("==", a[0], b[0]),
            lambda: self._compare_parts(relation, a[1:], b[1:]),
            lambda: "0" if relation == "==" else self.compare("<", a[0], b[0]),
        )

    def find(self, container: Value, wanted: Value) -> Value:
        """The position of an item or a key, or -1."""
        if container.type.kind != "dict":
            return self.invoke(support.find, [container, wanted])
        positions = self.load(INT, self.small_keys(container), FIELD)
        lookup = self._lookup(container, wanted)

        def read_small() -> Value:
            shifted = self.emit(f"lshr {positions}, {self.emit(f'shl {lookup[-1]}, 2')}")
            return integer(self.emit(f"sub i64 {self.emit(f'and i64 {shifted}, 15')}, 1"))

        is_small = self.emit(f"icmp ult {lookup[-1]}, {support.SMALL_KEYS}")
        is_small = self.emit(f"and i1 {is_small}, {self.is_found(positions)}")
        return self.choose(is_small, read_small, lambda: self.invoke(support.find_key, lookup))

    def is_found(self, position: Value) -> str:
        return self.emit(f"icmp sge {position}, 0")

    def get_item(self, container: Value, index: Value) -> Value:
        if container.type.kind == "dict":
            position = self.find(container, index)
            self.require(self.is_found(position))
            return self.source(self.dict_lists(container)[1]).at(position.code)
        if container.type.kind != "list" and index.code.lstrip("-").isdecimal():
            return self.unpack(container)[int(index.code)]
        if container.type.is_record:
            container = unstored(self.unpack(container))
        items = self.source(container)
        return items.at(self._position(index, items.length()))

    def set_item(self, container: Value, index: Value, item: Value) -> None:
        item = self.stored(self.convert(item, container.type.parts[-1]))
        if container.type.kind != "dict":
            position = self._position(index, self.length(container))
            self.store_item(container, position, item)
            return
        found, values = self.find(container, index), self.dict_lists(container)[1]
        with self.when(self.is_found(found)):
            self.store_item(values, found.code, item)
        with self.when(self.negation(self.is_found(found))):
            lookup, address = self._lookup(container, index), self.small_keys(container)
            arguments = [self.load(INT, address, FIELD), lookup[-1], integer(self.length(values))]
            self.store(address, self.invoke(support.with_small_key, arguments), FIELD)
            self.invoke(support.add_key, lookup)
            self.append(values, item)

    def _position(self, index: Value, length: str) -> str:
        if index.code.startswith("-"):
            position = self.emit(f"add i64 {length}, {index.code}")
            self.require(self.is_found(integer(position)))
            return position
        return self.runtime(INT, "@position", self.convert(index, INT), integer(length)).code

    def _lookup(self, mapping: Value, key: Value) -> list[Value]:
        keys, _, index = self.dict_lists(mapping)
        word = integer(self.convert(key, mapping.type.parts[0]).code)
        return [keys._replace(type=list_of(INT)), index, word]

    def invoke(
        self, function: Any, arguments: Sequence[Value], keywords: Mapping[str, Value] = {}
    ) -> Value:
        """Call a function of the subset."""
        function = inspect.unwrap(function)
        signature, hints = signature_of(function)
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        given = {
            n: v if isinstance(v, Value) else self.constant(v) for n, v in call.arguments.items()
        }
        patterns = [hints.get(name, value.type) for name, value in given.items()]
        bound: dict[Any, Type] = {}
        for pattern, value in zip(patterns, given.values()):
            bind_variables(pattern, value.type, bound)
        parameters = tuple(substitute(pattern, bound) for pattern in patterns)
        returns = substitute(hints["return"], bound)
        words = [self.stored(self.convert(*each)) for each in zip(given.values(), parameters)]
        wanted = Specialization(function, parameters, returns, tuple(bound.items()))
        return self.runtime(returns, self.unit.function(wanted), *words)


@cache
def signature_of(function: Any) -> tuple[inspect.Signature, dict[str, Type]]:
    hints = {name: type_of(hint) for name, hint in get_type_hints(function).items()}
    return inspect.signature(function), hints


def _has_layout_of(given: Type, wanted: Type) -> bool:
    if given in (wanted, NOTHING) or (given == NONE and wanted.llvm == "ptr"):
        return True
    is_alike = given.kind == wanted.kind and 0 < len(given.parts) == len(wanted.parts)
    return is_alike and all(map(_has_layout_of, given.parts, wanted.parts))
