"""Calls: of the subset's own functions and classes, and of the built-ins that it has."""

import ast
import heapq
import math
from functools import reduce
from typing import Any

from einfold.native import gil, words
from einfold.native.compiler import support
from einfold.native.compiler.expressions import NOT_GLOBAL, Expressions
from einfold.native.compiler.frame import Value, integer
from einfold.native.compiler.types import (
    BYTES,
    FLOAT,
    INT,
    NONE,
    NOTHING,
    CompileError,
    Type,
    list_of,
)
from einfold.native.compiler.unit import attribute_count

_IN_LIBM = (math.log, math.log2, math.exp, math.exp2, math.sqrt)
_SUPPORTED = {"insert": support.insert, "pop": support.pop_at}
_REPLACED: dict[Any, Any] = {heapq.heappush: support.heap_push, heapq.heappop: support.heap_pop}
_NONE = Value(NONE, "null")


class Calls(Expressions):
    def _Call(self, node: ast.Call) -> Value:
        callee = self.global_value(node.func)
        keywords = {str(each.arg): each.value for each in node.keywords}
        if callee is not NOT_GLOBAL and callee.__module__ in ("builtins", "math"):
            return self._built_in(callee, node.args, keywords)
        owner = None
        if callee is NOT_GLOBAL and isinstance(node.func, ast.Attribute):
            owner, callee = self.value(node.func.value), node.func.attr
        elif callee is NOT_GLOBAL:
            raise CompileError("only a function of a module, or a method, can be called")
        arguments = list(map(self.value, node.args))
        named = {name: self.value(each) for name, each in keywords.items()}
        if owner:
            return self._method(owner, callee, arguments, named)
        if callee in (words.to_bytes, words.from_bytes):
            given, made = (list_of(INT), BYTES)[:: 1 if callee is words.to_bytes else -1]
            return Value(made, self.convert(arguments[0], given).code)
        if callee is gil.release_gil:
            self.block.append("call void @release_gil(ptr %arena)")
            return _NONE
        if isinstance(callee, type):
            return self._construct(callee, arguments, named)
        return self.invoke(_REPLACED.get(callee, callee), arguments, named)

    def _construct(self, owner: Any, arguments: list[Value], named: dict[str, Value]) -> Value:
        kind = Type("object", (), owner)
        if not kind.is_record:
            made = self.allocate(kind, attribute_count(owner))
            self.invoke(owner.__init__, [made, *arguments], named)
            return made
        given = owner(*arguments, **named)
        return self._record(kind, [v if isinstance(v, Value) else self.constant(v) for v in given])

    def _record(self, kind: Type, fields: list[Value]) -> Value:
        return self.new_object(
            kind, list(map(self.convert, fields, self.unit.fields(kind).values()))
        )

    def _method(
        self, owner: Value, name: str, arguments: list[Value], named: dict[str, Value]
    ) -> Value:
        match owner.type.kind, name, arguments:
            case "object", "_replace", []:
                fields = dict(zip(self.unit.fields(owner.type), self.unpack(owner))) | named
                return self._record(owner.type, list(fields.values()))
            case "object", _, _:
                return self.invoke(getattr(owner.type.named, name), [owner, *arguments], named)
            case "list", "append", [item]:
                self.append(owner, self.convert(item, owner.type.parts[0]))
                return _NONE
            case "list", "pop", []:
                last = self.get_item(owner, integer(-1))
                self.store(owner.code, integer(self.emit(f"sub i64 {self.length(owner)}, 1")))
                return last
            case "list", "clear", []:
                self.store(owner.code, integer(0))
                return _NONE
            case "list", "extend", [items]:
                return self.extend(owner, items)
            case "list", "insert" | "pop", _:
                return self.invoke(_SUPPORTED[name], [owner, *arguments])
            case "list" | "tuple", "index", [item]:
                position = self.find(owner, item)
                self.require(self.is_found(position))
                return position
            case "dict", "get", [key, *default]:
                position, values = self.find(owner, key), self.source(self.dict_lists(owner)[1])
                absent = default[0] if default else _NONE
                return self.choose(
                    self.is_found(position), lambda: values.at(position.code), lambda: absent
                )
            case "int", "bit_length", []:
                zeros = self.emit(f"call i64 @llvm.ctlz.i64({self._absolute(owner)}, i1 false)")
                return integer(self.emit(f"sub i64 64, {zeros}"))
            case "int", "bit_count", []:
                return integer(self.emit(f"call i64 @llvm.ctpop.i64({self._absolute(owner)})"))
        raise CompileError(f"{owner.type}.{name} is not in the subset, with these arguments")

    def _built_in(self, callee: Any, nodes: list[ast.expr], keywords: dict[str, ast.expr]) -> Value:
        match callee.__name__, nodes, list(keywords):
            case "len", [items], []:
                return integer(self.iterable(items).length())
            case "list" | "tuple", [items], []:
                return self.new_list_of(items)
            case "sorted", [items], [] | ["key"]:
                return self._sorted(self.new_list_of(items), keywords.get("key"))
            case "sum" | "prod" as name, [items], []:
                return self._total(items, name)
            case "any" | "all" as name, [items], []:
                return self._search(items, stops_at=name == "any")
            case "min" | "max" as name, [items], [] | ["key"]:
                return self._best(items, name, keywords.get("key"))
            case "min" | "max" as name, _, []:
                return reduce(lambda a, b: self._better(name, a, b), map(self.value, nodes))
            case "bool", [operand], []:
                return self.boolean(self.test(operand))
            case "abs", [number], []:
                return self._absolute(self.value(number))
            case "float", [number], []:
                return self.convert(self.value(number), FLOAT)
            case "int", [number], []:
                return self._truncated(self.value(number))
            case "gcd", [a, b], []:
                return self.invoke(support.gcd, [self.value(a), self.value(b)])
            case name, [number], [] if callee in _IN_LIBM:
                return self.math(name, self.value(number))
        raise CompileError(f"{callee.__name__} is not in the subset, with these arguments")

    def _absolute(self, number: Value) -> Value:
        if number.type == FLOAT:
            return Value(FLOAT, self.emit(f"call double @llvm.fabs.f64({number})"))
        return self._better("max", number, self.arithmetic(ast.Sub, integer(0), number))

    def _truncated(self, number: Value) -> Value:
        if number.type == INT:
            return number
        self.require_below(number, 2.0**63)
        return integer(self.emit(f"fptosi {number} to i64"))

    def _total(self, items: ast.expr, name: str) -> Value:
        total, before = self.local("i64"), self.block
        start = len(before)
        with self.each(items) as item:
            if item.type != INT and name == "sum":  # From 3.12 on it compensates for rounding.
                raise CompileError("the sum of floats depends on Python's version: write a loop")
            operator = ast.Add if name == "sum" else ast.Mult
            self.store(total, self.arithmetic(operator, self.load(item.type, total), item))
        neutral = self.unit.constant(name == "prod", item.type)
        before.insert(start, f"store {item.type.llvm} {neutral}, ptr {total}")
        return self.load(item.type, total)

    def _search(self, items: ast.expr, stops_at: bool) -> Value:
        answer, after = self.variable(integer(int(not stops_at))), self.new_block()
        with self.each(items) as item:
            truth = self.truth(item)
            with self.when(truth if stops_at else self.negation(truth)):
                self.store(answer, integer(int(stops_at)))
                self.jump(after)
        self.jump(after, after)
        return self.load(INT, answer)

    def _beats(self, name: str, later: Value, best: Value) -> str:
        return self.compare("<", later, best) if name == "min" else self.compare("<", best, later)

    def _better(self, name: str, first: Value, second: Value) -> Value:
        return self.choose(self._beats(name, second, first), lambda: second, lambda: first)

    def _best(self, items: ast.expr, name: str, key: ast.expr | None) -> Value:
        seen, best, best_rank = self.variable(integer(0)), self.local("i64"), self.local("i64")
        with self.each(items) as item:
            rank = self._rank(item, key)
            is_better = self.either(
                self.truth(self.load(INT, seen)),
                lambda: self._beats(name, rank, self.load(rank.type, best_rank)),
                lambda: "1",
            )
            with self.when(is_better):
                for address, value in ((seen, integer(1)), (best, item), (best_rank, rank)):
                    self.store(address, value)
        self.require(self.truth(self.load(INT, seen)))
        return self.load(item.type, best)

    def _sorted(self, items: Value, key: ast.expr | None) -> Value:
        source = self.source(items)
        with self.when(self.emit(f"icmp sgt i64 {source.length()}, 1")):
            ranks = self.new_list(NOTHING, source.length())
            with self.counting(source.length) as index:
                self.append(ranks, rank := self._rank(source.at(index), key), has_room=True)
            self.invoke(support.sort, [items, ranks._replace(type=list_of(rank.type))])
        return items

    def _rank(self, item: Value, key: ast.expr | None) -> Value:
        if key is None:
            return item
        name, body = "the item", ast.Call(key, [ast.Name("the item")], [])
        with self.scope():
            if isinstance(key, ast.Lambda):
                self.assign(ast.Name(key.args.args[0].arg), item)
                return self.value(key.body)
            self.assign(ast.Name(name), item)
            return self.value(body)
