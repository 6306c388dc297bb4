"""The built-in function through which Python calls a compiled one.

It copies the arguments into the arena and the result out of it, by CPython's stable interface
alone. It returns `NotImplemented` if the code gives up. A result's sequences become tuples.
"""

from collections.abc import Callable, Iterable
from typing import Any

from einfold.native.compiler.frame import LIST_WORDS, Value, integer, unstored
from einfold.native.compiler.operators import Operators, signature_of
from einfold.native.compiler.statements import translate
from einfold.native.compiler.types import BYTES, FLOAT, INT, NONE, CompileError, Type
from einfold.native.compiler.unit import Unit
from einfold.native.words import WORD

_FIRST_CHUNK_BYTES = 2**15  # On the stack. Small plans need no more.
_OBJECT = NONE
_GLOBALS = """
@_Py_NoneStruct = external global i8
@_Py_NotImplementedStruct = external global i8
"""


def translate_entries(functions: Iterable[Callable[..., Any]]) -> str:
    """An LLVM module with a `METH_FASTCALL` function of the same name for each of these."""
    unit = Unit(translate)
    unit.definitions.append(_GLOBALS)
    for function in functions:
        unit.definitions += [_Entry(unit).body(function), _Entry(unit).guard(function.__name__)]
    return unit.text()


class _Entry(Operators):
    def guard(self, name: str) -> str:
        """The function that sets up the arena, and to which giving up returns."""
        chunk = self.local(f"[{_FIRST_CHUNK_BYTES} x i8]")
        self.block.append("%arena = alloca %Arena, align 16")
        end = self.word(chunk, _FIRST_CHUNK_BYTES // WORD)
        for at, address in enumerate((chunk, end, "null", "null")):
            self.store(self.word("%arena", at), Value(_OBJECT, address))
        jumped = self.emit(f"call i32 @_setjmp(ptr {self.word('%arena', 4)})")
        result = self.choose(
            self.emit(f"icmp eq i32 {jumped}, 0"),
            lambda: self.runtime(_OBJECT, f"@{name}.body", "ptr %arguments", "i64 %count"),
            self._decline,
        )
        self.block.append("call void @free_chunks(ptr %arena)")
        self.end_block(f"ret {result}")
        return self.definition(f"ptr @{name}(ptr %self, ptr %arguments, i64 %count)")

    def body(self, function: Callable[..., Any]) -> str:
        signature, hints = signature_of(function)
        self.require(self.emit(f"icmp eq i64 %count, {len(signature.parameters)}"))
        arguments = [
            self._read(self.load(_OBJECT, self.word("%arguments", position)), hints[name])
            for position, name in enumerate(signature.parameters)
        ]
        self.require(self.negation(self.truth(self._python(_OBJECT, "PyErr_Occurred"))))
        result = self.invoke(function, arguments)
        self.block.append("call void @take_gil(ptr %arena)")
        self.end_block(f"ret {self._write(result)}")
        parameters = "ptr %arena, ptr %arguments, i64 %count"
        return self.definition(f"internal ptr @{function.__name__}.body({parameters}) noinline")

    def _decline(self) -> Value:
        self._python(_OBJECT, "PyErr_Clear")
        return self._owned("@_Py_NotImplementedStruct")

    def _owned(self, constant: str) -> Value:
        self._python(_OBJECT, "Py_IncRef", Value(_OBJECT, constant))
        return Value(_OBJECT, constant)

    def _python(self, returns: Type, name: str, *arguments: Value) -> Value:
        self.unit.declare(f"{returns.llvm} @{name}({', '.join(a.type.llvm for a in arguments)})")
        listed = ", ".join(map(str, arguments))
        return Value(returns, self.emit(f"call {returns.llvm} @{name}({listed})"))

    def _object(self, name: str, *arguments: Value) -> Value:
        result = self._python(_OBJECT, name, *arguments)
        self.require(self.truth(result))
        return result

    def _size(self, name: str, given: Value) -> str:
        size = self._python(INT, name, given)
        self.require(self.is_found(size))
        return size.code

    def _read(self, given: Value, kind: Type) -> Value:
        if kind in (INT, FLOAT):  # A failure is noticed before the number is used.
            name = "PyLong_AsLongLong" if kind == INT else "PyFloat_AsDouble"
            return self._python(kind, name, given)
        is_none = self.emit(f"icmp eq {given}, @_Py_NoneStruct")
        return self.choose(is_none, lambda: self.constant(None), lambda: self._copy(given, kind))

    def _copy(self, given: Value, kind: Type) -> Value:
        if kind == BYTES:
            count = self.emit(f"udiv i64 {self._size('PyBytes_Size', given)}, {WORD}")
            data = self._python(_OBJECT, "PyBytes_AsString", given)
            made = self.allocate(BYTES, LIST_WORDS)
            self.set_head(made.code, count, count, data.code)
            return made
        if kind.kind == "dict":
            made, cursor = self.new_dict(kind), self.variable(integer(0))
            slots = [Value(_OBJECT, at) for at in (cursor, self.local("ptr"), self.local("ptr"))]
            count = self._size("PyDict_Size", given)
            with self.counting(lambda: count):
                self._python(INT, "PyDict_Next", given, *slots)
                key, item = (self.load(_OBJECT, slot.code) for slot in slots[1:])
                self.set_item(made, self._read(key, kind.parts[0]), self._read(item, kind.parts[1]))
            return made
        if kind.kind == "list":
            count = self._size("PySequence_Size", given)
            made = self.new_list(kind.parts[0], count)
            with self.counting(lambda: count) as index:
                item = self._object("PySequence_GetItem", given, integer(index))
                self._python(_OBJECT, "Py_DecRef", item)  # A list or a tuple still holds it.
                self.append(made, self._read(item, kind.parts[0]), has_room=True)
            return made
        if kind.kind != "tuple" and not kind.is_record:
            raise CompileError(f"Python cannot pass a {kind} to compiled code")
        fields = [
            self._read(self._object("PyTuple_GetItem", given, integer(position)), part)
            for position, part in enumerate(kind.parts or self.unit.fields(kind).values())
        ]
        return unstored(fields) if kind.parts else self.new_object(kind, fields)

    def _write(self, value: Value) -> Value:
        if value.type in (INT, FLOAT):
            name = "PyLong_FromLongLong" if value.type == INT else "PyFloat_FromDouble"
            return self._object(name, value)
        return self.choose(
            self.emit(f"icmp eq {value}, null"),
            lambda: self._owned("@_Py_NoneStruct"),
            lambda: self._write_container(value),
        )

    def _write_container(self, value: Value) -> Value:
        if value.type == BYTES:
            data = Value(_OBJECT, self.item_address(value, "0"))
            nbytes = integer(self.emit(f"mul i64 {self.length(value)}, {WORD}"))
            return self._object("PyBytes_FromStringAndSize", data, nbytes)
        if value.type.kind == "tuple":
            made = self._object("PyTuple_New", integer(len(value.type.parts)))
            for position, part in enumerate(self.unpack(value)):
                self._python(INT, "PyTuple_SetItem", made, integer(position), self._write(part))
            return made
        if value.type.kind != "list":
            raise CompileError(f"compiled code cannot return a {value.type} to Python")
        items = self.source(value)
        made = self._object("PyTuple_New", integer(items.length()))
        with self.counting(items.length) as index:
            self._python(INT, "PyTuple_SetItem", made, integer(index), self._write(items.at(index)))
        return made
