"""Expressions other than calls. The method for a kind of node has that kind's name."""

import ast
import builtins
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

from einfold.native.compiler import support
from einfold.native.compiler.frame import FIELD, Value, integer, unstored
from einfold.native.compiler.operators import Operators, Source
from einfold.native.compiler.types import FLOAT, INT, NOTHING, CompileError, Type, common, list_of
from einfold.native.compiler.unit import Unit

_RELATIONS = {ast.Eq: "==", ast.Lt: "<", ast.LtE: "<=", ast.Gt: "<", ast.GtE: "<="}
_OPPOSITES = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}
NOT_GLOBAL: Any = object()
_END = 2**62  # Of a slice that has none.


class Variable(NamedTuple):
    type: Type
    address: str


class Expressions(Operators):
    def __init__(self, unit: Unit, namespace: dict[str, Any]) -> None:
        super().__init__(unit)
        self.namespace = namespace
        self.names: ChainMap[str, Variable] = ChainMap()

    def value(self, node: ast.AST) -> Value:
        if (found := self.global_value(node)) is not NOT_GLOBAL:
            return self.constant(found)
        if not hasattr(self, f"_{type(node).__name__}"):
            raise CompileError(f"{type(node).__name__} is not in the subset")
        result: Value = getattr(self, f"_{type(node).__name__}")(node)
        return result

    def global_value(self, node: ast.AST) -> Any:
        """What a name of the module stands for, or `NOT_GLOBAL`."""
        match node:
            case ast.Name(name) if name not in self.names:
                if name not in self.namespace and not hasattr(builtins, name):
                    raise CompileError(f"{name} has no value here")
                return self.namespace.get(name, getattr(builtins, name, None))
            case ast.Attribute(owner, name) if isinstance(self.global_value(owner), ModuleType):
                return getattr(self.global_value(owner), name)
        return NOT_GLOBAL

    def test(self, node: ast.expr) -> str:
        """An expression's truth. Its operands need not have a common type."""
        match node:
            case ast.BoolOp(operator, [first, *others]):
                rest = partial(self.test, ast.BoolOp(operator, others) if others[1:] else others[0])
                if isinstance(operator, ast.And):
                    return self.either(self.test(first), rest, lambda: "0")
                return self.either(self.test(first), lambda: "1", rest)
            case ast.UnaryOp(ast.Not(), operand):
                return self.negation(self.test(operand))
        return self.truth(self.value(node))

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name("_"):
                pass
            case ast.Name(name):
                if name not in self.names.maps[0]:
                    self.names[name] = Variable(value.type, self.local(value.type.llvm))
                self.store(self.names[name].address, self.convert(value, self.names[name].type))
            case ast.Tuple(targets):
                for each, part in zip(targets, self.unpack(value, len(targets))):
                    self.assign(each, part)
            case ast.Subscript(container, index):
                self.set_item(self.value(container), self.value(index), value)
            case ast.Attribute(owner, name):
                instance = self.value(owner)
                kind = self.unit.fields(instance.type).setdefault(name, value.type)
                self.store(self._field(instance, name), self.convert(value, kind), FIELD)
            case _:
                raise CompileError(f"{ast.unparse(target)} cannot be assigned")

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    @contextmanager
    def each(self, node: ast.expr) -> Iterator[Value]:
        """Loop over an iterable. A generator expression becomes the loops themselves."""
        if isinstance(node, ast.GeneratorExp):
            with self._generating(node.generators, self.iterable(node.generators[0].iter)):
                yield self.value(node.elt)
            return
        items = self.iterable(node)
        with self.counting(items.length) as index:
            yield items.at(index)

    @contextmanager
    def _generating(self, clauses: list[ast.comprehension], first: Source) -> Iterator[None]:
        with self.scope(), ExitStack() as loops:
            for clause in clauses:
                items = first if clause is clauses[0] else self.iterable(clause.iter)
                self.assign(
                    clause.target, items.at(loops.enter_context(self.counting(items.length)))
                )
                for condition in clause.ifs:
                    self.go_on_if(self.test(condition), self.loops[-1].next)
            yield

    def iterable(self, node: ast.expr) -> Source:
        match node:
            case ast.Call(ast.Name("range"), bounds):
                return self._range(*map(self.value, bounds))
            case ast.Call(ast.Name("enumerate"), [items, *starts]):
                start = self.value(starts[0]) if starts else integer(0)
                return self._zip([self._range(start, integer(_END)), self.iterable(items)])
            case ast.Call(ast.Name("zip"), iterables, []):
                return self._zip(list(map(self.iterable, iterables)))
            case ast.Call(ast.Name("reversed"), [items]):
                forward = self.iterable(items)
                count = forward.length()
                last = self.emit(f"sub i64 {count}, 1")
                return Source(
                    lambda: count, lambda at: forward.at(self.emit(f"sub i64 {last}, {at}"))
                )
            case ast.Call(ast.Attribute(mapping, "items" | "values" as view), []):
                keys, values, _ = map(self.source, self.dict_lists(self.value(mapping)))
                return self._zip([keys, values]) if view == "items" else values
        return self.source(self.value(node))

    def _zip(self, sources: list[Source]) -> Source:
        return Source(
            lambda: reduce(partial(self._extreme, "slt"), [each.length() for each in sources]),
            lambda at: unstored([each.at(at) for each in sources]),
        )

    def _range(self, *bounds: Value) -> Source:
        start, stop, step = (*[integer(0)] * (len(bounds) == 1), *bounds, integer(1))[:3]
        count = self.arithmetic(ast.Sub, stop, start)
        if step != integer(1):  # Rounding up by dividing a negative number would be slow.
            toward_zero = self._extreme("sgt", self._extreme("slt", step.code, "1"), "-1")
            count = self.arithmetic(
                ast.Add, count, integer(self.emit(f"sub {step}, {toward_zero}"))
            )
            count = self.arithmetic(ast.FloorDiv, count, step)
        length = self._extreme("sgt", count.code, "0")
        return Source(
            lambda: length,
            lambda at: integer(self.emit(f"add {start}, {self.emit(f'mul {step}, {at}')}")),
        )

    def _extreme(self, predicate: str, a: str, b: str) -> str:
        return self.emit(
            f"select i1 {self.emit(f'icmp {predicate} i64 {a}, {b}')}, i64 {a}, i64 {b}"
        )

    def new_list_of(self, node: ast.expr) -> Value:
        """A list that nothing else holds."""
        is_slice = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)
        if is_slice or isinstance(node, ast.ListComp | ast.GeneratorExp):
            return self.value(node)
        items = self.iterable(node)
        count = items.length()
        made = self.new_list(NOTHING, count)
        with self.counting(lambda: count) as index:
            self.append(made, item := items.at(index), has_room=True)
        return made._replace(type=list_of(item.type))

    def _field(self, instance: Value, name: str) -> str:
        return self.word(instance.code, list(self.unit.fields(instance.type)).index(name))

    def _Constant(self, node: ast.Constant) -> Value:
        return self.constant(node.value)

    def _Name(self, node: ast.Name) -> Value:
        return self.load(*self.names[node.id])

    def _Attribute(self, node: ast.Attribute) -> Value:
        instance = self.value(node.value)
        if isinstance(getter := getattr(instance.type.named, node.attr, None), property):
            return self.invoke(getter.fget, [instance])
        if instance.type.kind != "object" or node.attr not in self.unit.fields(instance.type):
            raise CompileError(f"a {instance.type} has no attribute {node.attr}")
        kind = self.unit.fields(instance.type)[node.attr]
        return self.load(kind, self._field(instance, node.attr), FIELD)

    def _Subscript(self, node: ast.Subscript) -> Value:
        container = self.value(node.value)
        match node.slice:
            case ast.Slice(lower, upper, None):
                start = self.value(lower) if lower else integer(0)
                stop = self.value(upper) if upper else integer(_END)
                return self.invoke(support.between, [container, start, stop])
        return self.get_item(container, self.value(node.slice))

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self.arithmetic(type(node.op), self.value(node.left), self.value(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        match node:
            case ast.UnaryOp(ast.Not()):
                return self.boolean(self.test(node))
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return self.constant(-number)
        operand = self.value(node.operand)
        if operand.type == FLOAT and isinstance(node.op, ast.USub):
            return Value(FLOAT, self.emit(f"fneg {operand}"))
        start = {ast.USub: 0, ast.Invert: -1}[type(node.op)]
        return self.arithmetic(ast.Sub, integer(start), self.convert(operand, INT))

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        first, others = self.value(node.values[0]), node.values[1:]
        rest = partial(self.value, ast.BoolOp(node.op, others) if others[1:] else others[0])
        if isinstance(node.op, ast.And):
            return self.choose(self.truth(first), rest, lambda: first)
        return self.choose(self.truth(first), lambda: first, rest)

    def _IfExp(self, node: ast.IfExp) -> Value:
        yes, no = (partial(self.value, side) for side in (node.body, node.orelse))
        return self.choose(self.test(node.test), yes, no)

    def _Compare(self, node: ast.Compare) -> Value:
        def chain(left: Value, position: int) -> str:
            right = self.value(node.comparators[position])
            holds = self._relate(type(node.ops[position]), left, right)
            if position + 1 == len(node.ops):
                return holds
            return self.either(holds, lambda: chain(right, position + 1), lambda: "0")

        return self.boolean(chain(self.value(node.left), 0))

    def _relate(self, operator: Any, a: Value, b: Value) -> str:
        if operator in _OPPOSITES:
            return self.negation(self._relate(_OPPOSITES[operator], a, b))
        if operator is ast.Is:
            return self.emit(f"icmp eq ptr {self.stored(a).code}, {self.stored(b).code}")
        if operator is ast.In and b.type.kind == "tuple":
            matches = [self.compare("==", a, part) for part in self.unpack(b)]
            return reduce(lambda x, y: self.emit(f"or i1 {x}, {y}"), matches)
        if operator is ast.In:
            return self.is_found(self.find(b, a))
        if operator in (ast.Gt, ast.GtE):
            a, b = b, a
        return self.compare(_RELATIONS[operator], a, b)

    def _Tuple(self, node: ast.Tuple) -> Value:
        if not node.elts:
            return self.constant(())
        if any(isinstance(each, ast.Starred) for each in node.elts):
            return self._List(node)
        return unstored(list(map(self.value, node.elts)))

    def _List(self, node: ast.List | ast.Tuple) -> Value:
        if not any(isinstance(each, ast.Starred) for each in node.elts):
            items = list(map(self.value, node.elts))
            return self.list_from(items, common(item.type for item in items))
        return self.joined(
            [
                self.as_list(self.value(e.value if isinstance(e, ast.Starred) else ast.List([e])))
                for e in node.elts
            ]
        )

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Value:
        first = self.iterable(node.generators[0].iter)
        count = first.length()
        made = self.new_list(NOTHING, count)
        with self._generating(node.generators, first._replace(length=lambda: count)):
            self.append(made, item := self.value(node.elt), has_room=len(node.generators) == 1)
        return made._replace(type=list_of(item.type))

    _GeneratorExp = _ListComp

    def _Dict(self, node: ast.Dict) -> Value:
        pairs = [(self.value(k), self.value(v)) for k, v in zip(node.keys, node.values) if k]
        if len(pairs) < len(node.keys):
            raise CompileError("** is not in the subset")
        parts = (common(pair[side].type for pair in pairs) for side in (0, 1))
        made = self.new_dict(Type("dict", tuple(parts)))
        for key, item in pairs:
            self.set_item(made, key, item)
        return made

    def _DictComp(self, node: ast.DictComp) -> Value:
        made = self.new_dict(Type("dict"))
        with self._generating(node.generators, self.iterable(node.generators[0].iter)):
            key, item = self.value(node.key), self.value(node.value)
            made = made._replace(type=Type("dict", (key.type, item.type)))
            self.set_item(made, key, item)
        return made
