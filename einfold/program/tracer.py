"""A tracer takes an array's place while a function is traced. It is a node of an expression."""

import reprlib
from collections.abc import Callable, Iterator
from inspect import signature
from itertools import count
from math import prod
from typing import Any, NoReturn, TypeVar

import numpy as np

from einfold.engine.operands import as_plain, is_foreign, read_form
from einfold.errors import DTypeError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, is_half, require_cast
from einfold.planner.form import Form
from einfold.program.snapshots import snapshot

_Function = TypeVar("_Function", bound=Callable[..., Any])

PYTHON_NUMBERS = (bool, int, float, complex)
clock = count(1)
"""Orders the tracers, and so also the traces: an inner one begins later."""
_provided: dict[Any, Callable[..., Any]] = {}


def provides(*functions: Any) -> Callable[[_Function], _Function]:
    """Make this what NumPy's `functions` do when they are given a tracer."""

    def register(implementation: _Function) -> _Function:
        _provided.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    implementation = _provided.get(function)
    if implementation is None:
        module = getattr(function, "__module__", "numpy")
        _refuse(f"{module}.{function.__name__}")
    try:
        return implementation(*arguments, **keywords)
    except TypeError:
        try:
            signature(implementation).bind(*arguments, **keywords)
        except TypeError as error:
            raise TraceError(f"numpy.{function.__name__} cannot be traced so: {error}") from None
        raise


def _refuse(what: str, advice: str = "") -> NoReturn:
    raise TraceError(f"{what} is not supported on a traced value{advice}")


def _method(function: Any) -> Callable[..., "Tracer"]:
    return lambda *arguments, **keywords: _call(function, *arguments, **keywords)


def _operator(ufunc: Any, is_reflected: bool = False) -> Callable[..., "Tracer"]:
    def operate(*operands: Any) -> Any:
        if getattr(operands[-1], "__array_ufunc__", True) is None:
            return NotImplemented
        result = _call(ufunc, *(operands[::-1] if is_reflected else operands))
        if all(map(is_weak, operands)):
            return result.weakened()
        return result

    return operate


def _in_place(ufunc: Any) -> Callable[..., "Tracer"]:
    """An operator such as `+=` makes a new value. The old one may not be used again."""
    operate = _operator(ufunc)

    def update(self: "Tracer", other: Any) -> "Tracer":
        result = operate(self, other)
        if not self.shape:  # NumPy's scalars never change either.
            return result
        require_cast(result.dtype, self.dtype, "same_kind", f"the result of {ufunc.__name__}")
        if result.shape != self.shape:
            raise ShapeError(f"{ufunc.__name__} cannot write shape {result.shape} to {self.shape}")
        result = result.astype(self.dtype)
        self.owner.overwritten_at = next(clock)
        return result

    return update


def _needs_value(what: str, advice: str = "") -> Callable[..., NoReturn]:
    def refuse(self: "Tracer", *_: Any, **__: Any) -> NoReturn:
        raise TraceError(f"{what} needs the value of {self}, which is not known yet{advice}")

    return refuse


class TracedAttributeError(TraceError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


class Tracer:
    """A variable, a constant, or a primitive applied to other tracers."""

    __slots__ = (
        "array",
        "form",
        "is_weak",
        "level",
        "operands",
        "overwritten_at",
        "primitive",
        "serial",
    )

    def __init__(
        self,
        form: Form,
        level: int,
        primitive: Any = None,
        operands: tuple["Tracer", ...] = (),
        array: Array = None,
    ) -> None:
        self.form, self.primitive, self.operands, self.array = form, primitive, operands, array
        self.level = level
        """When the innermost trace began whose variables it depends on, or 0 if there is none."""
        self.serial = next(clock)
        self.is_weak = False
        """Whether it stands for a Python number, which takes on the precision of what it meets."""
        self.overwritten_at = 0
        """When an operator such as `+=` was applied to it or to a view of it."""

    @property
    def owner(self) -> "Tracer":
        """The value that it may be a view of, or else itself."""
        node = self
        while node.primitive is not None and node.primitive.may_be_view:
            node = node.operands[0]
        return node

    def weakened(self) -> "Tracer":
        self.is_weak = self.dtype.kind != "b"
        return self

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def dtype(self) -> DType:
        return self.form.dtype

    @property
    def ndim(self) -> int:
        return len(self.form.shape)

    @property
    def size(self) -> int:
        return prod(self.form.shape)

    real = property(_method(np.real))
    imag = property(_method(np.imag))
    T = property(_method(np.transpose))
    astype = _method(np.astype)
    clip = _method(np.clip)
    sum = _method(np.sum)
    max = _method(np.max)
    min = _method(np.min)

    def conj(self) -> "Tracer":
        """Unlike `numpy.conjugate`, the method leaves bools as they are."""
        return _method(np.conjugate)(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def reshape(self, *shape: Any, **keywords: Any) -> "Tracer":
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape, **keywords)

    def transpose(self, *axes: Any) -> "Tracer":
        return _method(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    __getitem__ = _method(np.ndarray.__getitem__)
    __neg__, __abs__, __invert__ = map(_operator, (np.negative, np.absolute, np.invert))
    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __rpow__ = _operator(np.power, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__, __imod__ = map(
        _in_place, (np.divide, np.floor_divide, np.remainder)
    )
    __ipow__, __imatmul__ = map(_in_place, (np.power, np.matmul))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __and__ = __rand__ = _operator(np.bitwise_and)
    __or__ = __ror__ = _operator(np.bitwise_or)
    __xor__ = __rxor__ = _operator(np.bitwise_xor)
    __lshift__, __rshift__, __divmod__ = map(_operator, (np.left_shift, np.right_shift, np.divmod))
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__: Any = _operator(np.equal)
    __ne__: Any = _operator(np.not_equal)

    __bool__ = _needs_value("branching (if, while, and, or, not, bool)", "; use numpy.where")
    __int__, __float__, __complex__ = map(_needs_value, ("int()", "float()", "complex()"))
    __round__ = _needs_value("round()")
    __index__ = _needs_value("an index, a length or a range", "; index with einfold.take")
    __array__ = _needs_value(
        "making an array or indexing one",
        "; use einfold's stack, take or einsum",
    )

    def __format__(self, spec: str) -> str:
        return _needs_value("formatting")(self) if spec else repr(self)

    def __pow__(self, exponent: Any) -> "Tracer":
        base = self
        if (
            self.dtype.kind == "b"
            and self.shape
            and type(exponent) in (int, float)
            and exponent == 2
        ):
            # An array's operator calls `numpy.square`, whose dtype is not that of `numpy.power`.
            base = self.astype((np.zeros(1, bool) ** exponent).dtype)
        return _operator(np.power)(base, exponent)

    def __pos__(self) -> "Tracer":
        return self

    def __len__(self) -> int:
        if not self.shape:
            _refuse("len() or iteration", " that has no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, *_: Any) -> NoReturn:
        _refuse("assigning to elements", "; use einfold.put_along_axis or numpy.where")

    def __getattr__(self, name: str) -> NoReturn:
        raise TracedAttributeError(f"the attribute {name!r} is not supported on a traced value")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        if method != "__call__":
            _refuse(f"numpy.{ufunc.__name__}.{method}")
        if keywords:
            hint = "; write a = a + b for a += b" * ("out" in keywords)
            _refuse(f"numpy.{ufunc.__name__} with {', '.join(keywords)}=", hint)
        return _call(ufunc, *operands)

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        return _call(function, *arguments, **keywords)

    def __repr__(self) -> str:
        origin = f" from {self.primitive.name}" if self.primitive else ""
        return f"<traced {self.form}{origin}>"


def is_weak(value: Any) -> bool:
    return value.is_weak if type(value) is Tracer else type(value) in (int, float, complex)


def as_array(value: Any) -> Any:
    """A tracer, a NumPy or CuPy array, or an array that an adapter will compute with."""
    if type(value) in (np.ndarray, Tracer) or is_foreign(value):
        return value
    return as_plain(value, "an operand")


def as_numbers(value: Any) -> Any:
    """`as_array`, for a value that is to be computed with."""
    array = as_array(value)
    dtype = array.dtype if type(array) is np.ndarray else form_of(array).dtype
    if dtype.kind not in "biufc" and not is_half(dtype):
        raise DTypeError(f"a program holds arrays of numbers, not {reprlib.repr(value)}")
    return array


def as_tracer(value: Any) -> Tracer:
    """Anything that is not traced becomes a constant."""
    if type(value) is Tracer:
        return value
    array = as_numbers(value)
    return Tracer(form_of(array), 0, array=snapshot(array))


def form_of(array: Any) -> Form:
    """Byte order is a matter of storage, so the form has none."""
    is_usual = type(array) in (np.ndarray, Tracer)
    shape, dtype = (array.shape, array.dtype) if is_usual else read_form(array)
    return Form(shape, dtype if dtype.isnative else dtype.newbyteorder("="))


provides(np.shape)(lambda a: a.shape)
provides(np.ndim)(lambda a: a.ndim)
