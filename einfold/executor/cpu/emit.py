"""Python for writing LLVM functions by hand: integers, loops, branches and calls.

A kernel is Python that runs once, at compile time. An ordinary `for` or `if` in it is unrolled or
decided there and then; `f.range` and `f.when` put a loop or a branch into the compiled code.
Addresses are plain integers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from llvmlite import binding, ir

from einfold.native.library import target_machine
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CACHE_LINE

Value: TypeAlias = Any
"""An llvmlite value of any type."""
Record = TypeVar("Record")

I64, I32, I1 = ir.IntType(64), ir.IntType(32), ir.IntType(1)
POINTER = ir.PointerType()


def _arithmetic(instruction: str) -> Callable[["Word", "Word | int"], "Word"]:
    def apply(self: "Word", other: "Word | int") -> "Word":
        return Word(self.f, getattr(self.f.ir, instruction)(self.value, raw(other)))

    return apply


def _comparison(operator: str) -> Callable[["Word", "Word | int"], "Word"]:
    def apply(self: "Word", other: "Word | int") -> "Word":
        return self.f.word(self.f.ir.icmp_signed(operator, self.value, raw(other)))

    return apply


class Word:
    """A 64-bit integer of the compiled code. A comparison gives 0 or 1."""

    def __init__(self, f: "Function", value: Value) -> None:
        self.f, self.value = f, value

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __rshift__ = _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Word is not known at compile time: branch on it with f.when")


def raw(word: Word | int) -> Value:
    return word.value if isinstance(word, Word) else I64(word)


class Variable:
    """A value that a loop or a branch changes. It ends up in a register."""

    _known: Value
    _known_in: Value

    def __init__(self, f: "Function", initial: Any) -> None:
        self._f = f
        self._is_word = isinstance(initial, Word | int)
        self._slot = f.prologue.alloca(I64 if self._is_word else initial.type)
        self.value = initial

    @property
    def value(self) -> Any:
        if self._known_in is not self._f.ir.block:
            self._known, self._known_in = self._f.ir.load(self._slot), self._f.ir.block
        return Word(self._f, self._known) if self._is_word else self._known

    @value.setter
    def value(self, new: Any) -> None:
        # Within one block it is not loaded again, which shortens the text that LLVM must read.
        self._known = raw(new) if self._is_word else new
        self._known_in = self._f.ir.block
        self._f.ir.store(self._known, self._slot)


class Function:
    """A function under construction. It takes words and returns one."""

    def __init__(self, module: ir.Module, name: str, arity: int) -> None:
        self.module = module
        self._function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
        self._function.attributes.add("nounwind")
        self._function.attributes.add("noinline")
        self.arguments = [Word(self, argument) for argument in self._function.args]
        self.prologue = ir.IRBuilder(self._function.append_basic_block())
        self.ir = ir.IRBuilder(self._function.append_basic_block())
        self.prologue.position_before(self.prologue.branch(self.ir.block))

    def variable(self, initial: Any) -> Variable:
        return Variable(self, initial)

    def shared(self, name: str, nbytes: int = WORD) -> Word:
        """The address of some memory, zero at first, that every function can name."""
        if name not in self.module.globals:
            memory = ir.GlobalVariable(self.module, ir.ArrayType(I64, nbytes // WORD), name)
            memory.initializer, memory.align = ir.Constant(memory.value_type, None), CACHE_LINE
        return self.address_of(name)

    def local(self, nbytes: int) -> Word:
        """The address of some memory on the stack."""
        return Word(
            self, self.ir.ptrtoint(self.prologue.alloca(ir.ArrayType(I64, nbytes // WORD)), I64)
        )

    def range(self, start: Word | int, stop: Word | int, step: Word | int = 1) -> Iterator[Word]:
        """A loop. The body of the `for` is emitted once."""
        position = self.variable(start)
        for _ in self.while_(lambda: position.value < stop):
            yield position.value
            position.value += step

    def rows(self, start: Word, end: Word, step: Word | int) -> Iterator[Word]:
        """A loop over the addresses of a table that has at least one row."""
        position = self.variable(start)
        body, after = self._block(), self._block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        yield position.value
        position.value += step
        self.ir.cbranch(self.truth(position.value < end), body, after)
        self.ir.position_at_end(after)

    def while_(self, condition: Callable[[], Word | int]) -> Iterator[None]:
        head, body, after = self._block(), self._block(), self._block()
        self.ir.branch(head)
        self.ir.position_at_end(head)
        self.ir.cbranch(self.truth(condition()), body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(head)
        self.ir.position_at_end(after)

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        with self.ir.if_then(self.truth(condition)):
            yield

    def either(self, condition: Word) -> Iterator[bool]:
        """A branch whose two sides share their source: the body is emitted for True and False."""
        with self.ir.if_else(self.truth(condition)) as sides:
            for outcome, side in zip((True, False), sides):
                with side:
                    yield outcome

    def select(self, condition: Word | int, yes: Word | int, no: Word | int) -> Word:
        return Word(self, self.ir.select(self.truth(condition), raw(yes), raw(no)))

    def minimum(self, a: Word, b: Word | int) -> Word:
        return self.select(a < b, a, b)

    def maximum(self, a: Word, b: Word | int) -> Word:
        return self.select(a > b, a, b)

    def leave(self, result: Word | int = 0) -> None:
        self.ir.ret(raw(result))

    def pointer(self, address: Word) -> Value:
        return self.ir.inttoptr(address.value, POINTER)

    def load(self, address: Word) -> Word:
        return Word(self, self.load_as(I64, address))

    def load_int(self, address: Word) -> Word:
        """Load a C `int`."""
        return Word(self, self.ir.sext(self.load_as(I32, address), I64))

    def load_as(self, kind: ir.Type, address: Word) -> Value:
        return self.ir.load(self.pointer(address), align=1, typ=kind)

    def store(self, address: Word, value: Any) -> None:
        value = raw(value) if isinstance(value, Word | int) else value
        self.ir.store(value, self.pointer(address), align=1)

    def read(self, record: Callable[..., Record], address: Word) -> Record:
        """Load a record. LLVM drops the loads of fields that go unused."""
        count = len(record._fields)  # type: ignore[attr-defined]
        return record(*(self.load(address + WORD * field) for field in range(count)))

    def write(self, address: Word, record: Sequence[Word | int]) -> None:
        for field, value in enumerate(record):
            self.store(address + WORD * field, value)

    def fields(self, record: Callable[..., Record], address: Word) -> Record:
        """The addresses of a record's fields."""
        count = len(record._fields)  # type: ignore[attr-defined]
        return record(*(address + WORD * field for field in range(count)))

    def atomic(self, operation: str, address: Word, operand: Word | int) -> Word:
        """Apply `"add"` or `"xchg"` to a shared word, and return what it held."""
        return Word(
            self, self.ir.atomic_rmw(operation, self.pointer(address), raw(operand), "seq_cst")
        )

    def atomic_load(self, address: Word) -> Word:
        return Word(self, self.ir.load_atomic(self.pointer(address), "seq_cst", WORD, typ=I64))

    def call(self, callee: Word | str, *arguments: Word | int) -> Word:
        """Call a function of words, by name or by address. It may be a C function."""
        signature = ir.FunctionType(I64, [I64] * len(arguments))
        if isinstance(callee, str):
            target = self._declare(callee, signature)
        else:
            target = self.ir.inttoptr(callee.value, signature.as_pointer())
        return Word(self, self.ir.call(target, list(map(raw, arguments))))

    def call_int(self, callee: str, *arguments: Word | int) -> Word:
        """Call a C function that returns an `int`."""
        return self.call(callee, *arguments) & 0xFFFFFFFF

    def address_of(self, name: str) -> Word:
        return Word(self, self.ir.ptrtoint(self.module.globals[name], I64))

    def intrinsic(self, name: str, returns: ir.Type, arguments: Sequence[Value]) -> Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.ir.call(self._declare(name, signature), arguments)

    def prefetch(self, address: Word) -> None:
        to_read, into_second_level, data = I32(0), I32(2), I32(1)
        arguments = [self.pointer(address), to_read, into_second_level, data]
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), arguments)

    def _declare(self, name: str, signature: ir.FunctionType) -> Value:
        return self.module.globals.get(name) or ir.Function(self.module, signature, name)

    def _block(self) -> Value:
        return self._function.append_basic_block()

    def word(self, truth: Value) -> Word:
        return Word(self, self.ir.zext(truth, I64))

    def truth(self, condition: Word | int) -> Value:
        return self.ir.icmp_signed("!=", raw(condition), I64(0))


def new_module() -> ir.Module:
    module = ir.Module()
    module.triple = binding.get_process_triple()
    return module


def assemble(module: ir.Module, cpu: str = "", features: str = "") -> bytes:
    """An object file, for a processor as LLVM names it."""
    target, parsed = target_machine(cpu, features), binding.parse_assembly(str(module))
    parsed.verify()
    # The emitters have unrolled and vectorised by hand. More passes only lengthen the build.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(target, binding.PipelineTuningOptions()))
    code: bytes = target.emit_object(parsed)
    return code
