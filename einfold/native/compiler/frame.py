"""The text of one LLVM function: its blocks and branches, and how values lie in memory.

Every value is one word. A tuple or an object is the address of its fields, and a list that of
its length, its capacity and the address of its items.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from einfold.native.compiler.types import INT, NONE, Type, list_of
from einfold.native.compiler.unit import Unit
from einfold.native.words import WORD

LIST_WORDS = 3
_DICT_WORDS = 3 * LIST_WORDS + 1
_POINTER = NONE
# What a word of memory is. Writing a list's item then lets LLVM keep its length in a register.
_HEAD, ITEM, FIELD = (f", !tbaa !{number}" for number in (4, 5, 6))


class Value(NamedTuple):
    type: Type
    code: str
    """An LLVM operand. It is empty for a tuple that has not been stored yet."""
    parts: tuple["Value", ...] = ()

    def __str__(self) -> str:
        return f"{self.type.llvm} {self.code}"


class Block(list[str]):
    """A label, and then instructions."""

    @property
    def name(self) -> str:
        return f"%{self[0][:-1]}"


class LoopExits(NamedTuple):
    """Where `continue` and `break` go."""

    next: Block
    done: Block


def integer(code: str | int) -> Value:
    return Value(INT, str(code))


def unstored(parts: Sequence[Value]) -> Value:
    return Value(Type("tuple", tuple(part.type for part in parts)), "", tuple(parts))


class Frame:
    def __init__(self, unit: Unit) -> None:
        self.unit, self._numbers = unit, count()
        self._blocks: list[Block] = []
        self._entry, self.block = self.new_block(), self.new_block()
        self.loops: list[LoopExits] = []

    def definition(self, head: str) -> str:
        self._entry.append(f"br label {self._blocks[1].name}")
        self.block.append("unreachable")
        return "\n".join([f"define {head} {{", *map("\n  ".join, self._blocks), "}"])

    def emit(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.block.append(f"{name} = {instruction}")
        return name

    def runtime(self, returns: Type, name: str, *arguments: object) -> Value:
        """Call a function that takes the arena first."""
        listed = ", ".join(["ptr %arena", *map(str, arguments)])
        return Value(returns, self.emit(f"call {returns.llvm} {name}({listed})"))

    def require(self, truth: str) -> None:
        self.block.append(f"call void @require(ptr %arena, i1 {truth})")

    def give_up(self) -> None:
        self.block.append("call void @give_up(ptr %arena)")

    def new_block(self) -> Block:
        self._blocks.append(Block([f"b{next(self._numbers)}:"]))
        return self._blocks[-1]

    def end_block(self, instruction: str, following: Block | None = None) -> None:
        self.block.append(instruction)
        self.block = following or self.new_block()

    def jump(self, target: Block, following: Block | None = None) -> None:
        self.end_block(f"br label {target.name}", following)

    def go_on_if(self, truth: str, otherwise: Block) -> None:
        then = self.new_block()
        self.end_block(f"br i1 {truth}, label {then.name}, label {otherwise.name}", then)

    @contextmanager
    def when(self, truth: str) -> Iterator[None]:
        after = self.new_block()
        self.go_on_if(truth, after)
        yield
        self.jump(after, after)

    @contextmanager
    def counting(self, limit: Callable[[], str]) -> Iterator[str]:
        """A loop from 0 up to a limit that is read before each iteration."""
        slot, head = self.variable(integer(0)), self.new_block()
        loop = LoopExits(self.new_block(), self.new_block())
        self.jump(head, head)
        index = self.load(INT, slot).code
        self.go_on_if(self.emit(f"icmp slt i64 {index}, {limit()}"), loop.done)
        self.loops.append(loop)
        yield index
        self.loops.pop()
        self.jump(loop.next, loop.next)
        self.store(slot, integer(self.emit(f"add nuw nsw i64 {index}, 1")))
        self.jump(head, loop.done)

    def local(self, llvm: str) -> str:
        """The address of some memory on the stack."""
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = alloca {llvm}, align 16")
        return name

    def variable(self, initial: Value) -> str:
        slot = self.local(initial.type.llvm)
        self.store(slot, initial)
        return slot

    def word(self, address: str, position: str | int) -> str:
        """The address of a later word."""
        return self.emit(f"getelementptr inbounds i64, ptr {address}, i64 {position}")

    def load(self, kind: Type, address: str, role: str = "") -> Value:
        return Value(kind, self.emit(f"load {kind.llvm}, ptr {address}{role}"))

    def store(self, address: str, value: Value, role: str = "") -> None:
        self.block.append(f"store {self.stored(value)}, ptr {address}{role}")

    def stored(self, value: Value) -> Value:
        """A value as one word."""
        return value if value.code else self.new_object(value.type, value.parts)

    def allocate(self, kind: Type, words: int) -> Value:
        return self.runtime(kind, "@allocate", integer(words * WORD))

    def new_object(self, kind: Type, fields: Sequence[Value]) -> Value:
        fields = list(map(self.stored, fields))
        made = self.allocate(kind, len(fields))
        for position, field in enumerate(fields):
            self.store(self.word(made.code, position), field, FIELD)
        return made

    def new_list(self, item: Type, capacity: str | int) -> Value:
        return self.runtime(list_of(item), "@new_list", integer(capacity))

    def set_head(self, head: str, length: str | int, capacity: str | int, items: str) -> None:
        for at, field in enumerate((integer(length), integer(capacity), Value(_POINTER, items))):
            self.store(self.word(head, at), field, _HEAD)

    def length(self, items: Value) -> str:
        return self.load(INT, items.code, _HEAD).code

    def item_address(self, items: Value, position: str) -> str:
        return self.word(self.load(_POINTER, self.word(items.code, 2), _HEAD).code, position)

    def load_item(self, kind: Type, items: Value, position: str) -> Value:
        return self.load(kind, self.item_address(items, position), ITEM)

    def store_item(self, items: Value, position: str, item: Value) -> None:
        self.store(self.item_address(items, position), item, ITEM)

    def append(self, items: Value, item: Value, has_room: bool = False) -> None:
        item, length = self.stored(item), self.length(items)
        if not has_room:
            capacity = self.load(INT, self.word(items.code, 1), _HEAD)
            with self.when(self.emit(f"icmp eq {capacity}, {length}")):
                self.block.append(f"call void @grow(ptr %arena, {items}, i64 1) cold")
        self.store_item(items, length, item)
        self.store(items.code, integer(self.emit(f"add nuw nsw i64 {length}, 1")), _HEAD)

    def new_dict(self, kind: Type, capacity: int = 8) -> Value:
        made = self.allocate(kind, _DICT_WORDS + 2 * capacity)
        for number, room in enumerate((capacity, capacity, 0)):
            items = self.word(made.code, _DICT_WORDS + number * capacity)
            self.set_head(self.word(made.code, number * LIST_WORDS), 0, room, items)
        self.store(self.small_keys(made), integer(0), FIELD)
        return made

    def small_keys(self, mapping: Value) -> str:
        """The address of the word that `support.with_small_key` keeps."""
        return self.word(mapping.code, 3 * LIST_WORDS)

    def dict_lists(self, mapping: Value) -> list[Value]:
        """A dict's keys, its values and its index."""
        items = (*mapping.type.parts, INT)
        return [
            Value(list_of(item), self.word(mapping.code, number * LIST_WORDS))
            for number, item in enumerate(items)
        ]
