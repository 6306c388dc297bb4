"""Statements, and so whole functions."""

import ast
import inspect

from einfold.native.compiler.calls import Calls
from einfold.native.compiler.expressions import Variable
from einfold.native.compiler.frame import LoopExits, Value
from einfold.native.compiler.types import NONE, CompileError, Type, substitute, type_of
from einfold.native.compiler.unit import Specialization, Unit, syntax_of


def translate(unit: Unit, wanted: Specialization, name: str) -> str:
    """The definition of a function. It takes the arena, and then its own arguments."""
    body, parameters = _Statements(unit, wanted), ["ptr noalias %arena"]
    for parameter, kind in zip(inspect.signature(wanted.function).parameters, wanted.parameters):
        argument = Value(kind, f"%argument.{parameter}")
        body.assign(ast.Name(parameter), argument)
        parameters.append(str(argument))
    body.run(syntax_of(wanted.function).body)
    if wanted.returns == NONE:
        body.run([ast.Return()])
    body.give_up()
    return body.definition(
        f"internal {wanted.returns.llvm} {name}({', '.join(parameters)}) nounwind optsize"
    )


class _Statements(Calls):
    def __init__(self, unit: Unit, wanted: Specialization) -> None:
        super().__init__(unit, wanted.function.__globals__)
        self._wanted = wanted

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._run(statement)
            except CompileError as error:
                place = f"{inspect.getsourcefile(self._wanted.function)}:{statement.lineno}"
                error.add_note(f"at {place}")
                raise

    def _run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Expr(expression):
                self.value(expression)
            case ast.Assign(targets, expression):
                value = self.value(expression)
                for target in targets:
                    self.assign(target, value)
            case ast.AnnAssign(target, annotation, expression):
                kind = self._annotated(annotation)
                if isinstance(target, ast.Name):
                    self.names[target.id] = Variable(kind, self.local(kind.llvm))
                if expression:
                    self.assign(target, self.convert(self.value(expression), kind))
            case ast.AugAssign(target, operator, expression):
                before = self.value(target)
                if before.type.llvm == "ptr" or any(type(n) is ast.Call for n in ast.walk(target)):
                    raise CompileError("only a number, found without a call, can change in place")
                self.assign(target, self.arithmetic(type(operator), before, self.value(expression)))
            case ast.If(condition, then, otherwise):
                other, after = self.new_block(), self.new_block()
                self.go_on_if(self.test(condition), other)
                self.run(then)
                self.jump(after, other)
                self.run(otherwise)
                self.jump(after, after)
            case ast.While(condition, body, []):
                loop = LoopExits(self.new_block(), self.new_block())
                self.jump(loop.next, loop.next)
                self.go_on_if(self.test(condition), loop.done)
                self.loops.append(loop)
                self.run(body)
                self.jump(self.loops.pop().next, loop.done)
            case ast.For(target, items, body, []):
                source = self.iterable(items)
                with self.counting(source.length) as index:
                    self.assign(target, source.at(index))
                    self.run(body)
            case ast.Break():
                self.jump(self.loops[-1].done)
            case ast.Continue():
                self.jump(self.loops[-1].next)
            case ast.Return(expression):
                result = self.value(expression or ast.Constant(None))
                self.end_block(f"ret {self.stored(self.convert(result, self._wanted.returns))}")
            case ast.Assert(condition):
                self.require(self.test(condition))
            case ast.Raise():
                self.give_up()
            case _:
                raise CompileError(f"this {type(statement).__name__} is not in the subset")

    def _annotated(self, annotation: ast.expr) -> Type:
        hint = eval(compile(ast.Expression(annotation), "<annotation>", "eval"), self.namespace)
        return substitute(type_of(hint), dict(self._wanted.variables))
