"""A tracer takes an array's place while a function is traced. It is a node of an expression."""

import math
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator
from inspect import signature
from itertools import count
from typing import Any, NoReturn, TypeVar

import numpy as np

from einfold.engine.operands import as_plain, is_foreign, read_form
from einfold.errors import DTypeError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, is_narrow_float
from einfold.planner.form import Form
from einfold.program.snapshots import snapshot

_Function = TypeVar("_Function", bound=Callable[..., Any])

PYTHON_NUMBERS = (bool, int, float, complex)
clock = count(1)
"""Orders the tracers, and so also the traces: an inner one begins later."""
provided: dict[Any, Callable[..., Any]] = {}
"""What NumPy's functions do when they are given a tracer."""
_viewing: set[Any] = set()


def provides(*functions: Any, views: bool = False) -> Callable[[_Function], _Function]:
    """Make this what NumPy's `functions` do when they are given a tracer. Unless it `views`, its
    result shares no memory with an argument."""

    def register(implementation: _Function) -> _Function:
        provided.update(dict.fromkeys(functions, implementation))
        _viewing.update(functions * views)
        return implementation

    return register


def call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """One of NumPy's functions on traced values."""
    implementation, began = provided.get(function), next(clock)
    if implementation is None:
        module = getattr(function, "__module__", "numpy")
        refuse(f"{module}.{function.__name__}")
    if type(out := keywords.pop("out", None)) is Tracer:
        result = call(function, *arguments, **keywords)
        if result.shape != out.shape:
            raise ShapeError(
                f"{function.__name__} cannot write shape {result.shape} to {out.shape}"
            )
        call(np.copyto, out, result)
        return out
    if out is not None:
        raise TraceError(f"numpy.{function.__name__} cannot write to an untraced array")
    try:
        result = implementation(*arguments, **keywords)
    except TypeError:
        try:
            signature(implementation).bind(*arguments, **keywords)
        except TypeError as error:
            raise TraceError(f"numpy.{function.__name__} cannot be traced so: {error}") from None
        raise
    if type(result) is Tracer and result.memory.serial < began and function not in _viewing:
        return as_tracer(result).apart()
    return result


def refuse(what: str, advice: str = "") -> NoReturn:
    raise TraceError(f"{what} is not supported on a traced value{advice}")


def _method(function: Any) -> Callable[..., "Tracer"]:
    return lambda *arguments, **keywords: call(function, *arguments, **keywords)


def _operator(ufunc: Any, is_reflected: bool = False) -> Callable[..., "Tracer"]:
    def operate(*operands: Any) -> Any:
        other = operands[-1]
        if getattr(other, "__array_ufunc__", True) is None and not isinstance(other, Packed):
            return NotImplemented
        result = call(ufunc, *(operands[::-1] if is_reflected else operands))
        if all(map(is_weak, operands)):
            return result.weakened()
        return result

    return operate


def _in_place(ufunc: Any) -> Callable[..., "Tracer"]:
    operate = _operator(ufunc)

    def update(self: "Tracer", other: Any) -> "Tracer":
        if not self.shape:  # NumPy's scalars never change either.
            return operate(self, other)
        return call(np.ufunc.__call__, ufunc, (self, other), self)  # type: ignore[no-any-return]

    return update


def _needs_value(what: str, advice: str = "") -> Callable[..., NoReturn]:
    def refuse(self: "Tracer", *_: Any, **__: Any) -> NoReturn:
        raise TraceError(f"{what} needs the value of {self}, which is not known yet{advice}")

    return refuse


class TracedAttributeError(TraceError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


class Memory:
    """What an array and its views would share."""

    __slots__ = ("is_overwritten", "serial")

    def __init__(self, serial: int) -> None:
        self.serial, self.is_overwritten = serial, False


class Tracer:
    """A variable, a constant, or a primitive applied to other tracers.

    The expression never changes. A write makes a new one, to which `as_tracer` then leads.
    """

    __slots__ = (
        "array",
        "form",
        "is_weak",
        "level",
        "memory",
        "operands",
        "primitive",
        "replacement",
        "serial",
        "source",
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
        """Tracers with the same serial are the same expression."""
        self.is_weak = False
        """Whether it stands for a Python number, which takes on the precision of what it meets."""
        is_view = primitive is not None and primitive.may_be_view
        self.memory: Memory = operands[0].memory if is_view else Memory(self.serial)
        self.replacement: Tracer | None = None
        """What it holds since it was written to."""
        self.source: tuple[Tracer, Any] | None = None
        """The tracer and the key that it is a slice of, which writes pass to and from."""

    def apart(self) -> "Tracer":
        """The same expression as an array of its own, which no write to another reaches."""
        other = Tracer(self.form, self.level, array=self.array)
        other.primitive, other.operands = self.primitive, self.operands
        other.serial, other.is_weak = self.serial, self.is_weak
        return other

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
        return math.prod(self.form.shape)

    @property
    def itemsize(self) -> int:
        return self.form.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.form.nbytes

    real = property(_method(np.real))
    imag = property(_method(np.imag))
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    astype, view, clip = map(_method, (np.astype, np.ndarray.view, np.clip))
    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_method, (np.max, np.min, np.argmax, np.argmin))
    any, all, cumsum, cumprod = map(_method, (np.any, np.all, np.cumsum, np.cumprod))
    argsort, searchsorted, take = map(_method, (np.argsort, np.searchsorted, np.take))
    dot, trace, diagonal = map(_method, (np.dot, np.trace, np.diagonal))
    ravel, squeeze, swapaxes = map(_method, (np.ravel, np.squeeze, np.swapaxes))
    repeat = _method(np.repeat)
    copy = __copy__ = _method(np.copy)

    def flatten(self, order: str = "C") -> "Tracer":
        return self.ravel(order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **keywords: Any) -> None:
        self[...] = call(np.sort, self, axis, **keywords)

    def conj(self) -> "Tracer":
        """Unlike `numpy.conjugate`, the method leaves bools as they are."""
        return _method(np.conjugate)(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def reshape(self, *shape: Any, **keywords: Any) -> "Tracer":
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape, **keywords)

    def transpose(self, *axes: Any) -> "Tracer":
        return _method(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    __getitem__, __setitem__ = map(_method, (np.ndarray.__getitem__, np.ndarray.__setitem__))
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
        "; use numpy.stack or einfold.take, and assign only to a traced array, such as one "
        "from numpy.zeros_like(x) or numpy.zeros(shape, like=x)",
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
        return as_tracer(self).apart()

    def __len__(self) -> int:
        if not self.shape:
            refuse("len() or iteration", " that has no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> NoReturn:
        raise TracedAttributeError(f"the attribute {name!r} is not supported on a traced value")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        if ufunc is getattr(sys.modules.get("scipy.special"), "erf", None):
            ufunc = math.erf  # It stands for SciPy's, which only a caller imports.
        if method in ("at", "outer", "reduce"):
            if "out" in keywords:  # NumPy passes a tuple.
                (keywords["out"],) = keywords["out"]
            return call(getattr(np.ufunc, method), ufunc, *operands, **keywords)
        if method != "__call__":
            refuse(f"numpy.{ufunc.__name__}.{method}")
        if keywords.keys() - {"out"}:
            refuse(f"numpy.{ufunc.__name__} with {', '.join(keywords)}=")
        if keywords:
            return call(np.ufunc.__call__, ufunc, operands, *keywords["out"])
        return call(ufunc, *operands)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *given: Any, **named: Any) -> Any:
        """CuPy's ufuncs call this as NumPy's call `__array_ufunc__`."""
        cupy, name = sys.modules["cupy"], kernel.name.rpartition("_")[2]
        ufuncs = (f for f in provided if getattr(cupy, f.__name__, None) is kernel)
        ufunc = math.erf if name == "erf" else next(ufuncs, None) or refuse(kernel.name)
        operands, outs = given[: kernel.nin], given[kernel.nin :]
        if outs or "out" in named:
            named["out"] = outs or (named["out"],)
        return self.__array_ufunc__(ufunc, "__call__", *operands, **named)

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        return call(function, *arguments, **keywords)

    def __repr__(self) -> str:
        origin = f" from {self.primitive.name}" if self.primitive else ""
        return f"<traced {self.form}{origin}>"


class Packed:
    """An array that is stored as several others. A trace sees those, and how they are unpacked."""

    def __init__(self, packing: Any, arrays: Iterable[Any]) -> None:
        self.packing, self.arrays = packing, tuple(arrays)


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
    if dtype.kind not in "biufc" and not is_narrow_float(dtype):
        raise DTypeError(f"a program holds arrays of numbers, not {reprlib.repr(value)}")
    return array


def as_tracer(value: Any) -> Tracer:
    """Anything that is not traced becomes a constant."""
    if type(value) is Tracer:
        return _as_it_is_now(value) if value.memory.is_overwritten else value
    if isinstance(value, Packed):
        return value.packing.unpacked(value.arrays)  # type: ignore[no-any-return]
    array = as_numbers(value)
    return Tracer(form_of(array), 0, array=snapshot(array))


def _as_it_is_now(x: Tracer) -> Tracer:
    while x.memory.is_overwritten:
        if x.source is not None:
            x = x.source[0][x.source[1]]
        elif x.replacement is not None:
            x = x.replacement
        else:
            raise TraceError(
                f"{x} is used after an in-place operator or an assignment changed memory that it "
                "may share through a reshape or a transpose; write a = a + b, or copy() it first"
            )
    return x


def form_of(array: Any) -> Form:
    """Byte order is a matter of storage, so the form has none."""
    is_usual = type(array) in (np.ndarray, Tracer)
    shape, dtype = (array.shape, array.dtype) if is_usual else read_form(array)
    return Form(shape, dtype if dtype.isnative else dtype.newbyteorder("="))


provides(np.shape)(lambda a: a.shape)
provides(np.ndim)(lambda a: a.ndim)
provides(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
provides(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
provides(np.isrealobj)(lambda x: x.dtype.kind != "c")


@provides(np.result_type)
def _result_type(*given: Any) -> DType:
    def stand_in(x: Tracer) -> Any:
        return x.dtype.type().item() if x.is_weak else x.dtype

    return np.result_type(*(stand_in(x) if type(x) is Tracer else x for x in given))
