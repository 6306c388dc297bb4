"""A program as JSON. Reading it checks everything, and runs no code but the primitives' `infer`."""

import reprlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from einfold.errors import DTypeError, EinfoldError, ProgramError
from einfold.executor.backend import Array
from einfold.options import ByLabel
from einfold.planner.dtypes import FLOAT8, DType, read_dtype
from einfold.planner.form import Form
from einfold.program.custom import without_custom_rules
from einfold.program.graph import Graph, GraphStep
from einfold.program.primitive import PRIMITIVES, Primitive, checked_form, require_possible
from einfold.program.pytree import LEAF, NOTHING, PyTree, row
from einfold.program.tracer import Packed

FORMAT_VERSION = 1
_DTYPES = (
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *FLOAT8,
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
_DEEPEST_PYTREE = 32  # Far within Python's limit on recursion.


class Recording(NamedTuple):
    graph: Graph
    constants: tuple[Array, ...]
    """The graph's last inputs."""
    arguments: PyTree
    results: PyTree


class _Constant(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    data: str
    """Row-major, little-endian bytes in base64."""


class _Step(NamedTuple):
    primitive: str
    operands: tuple[int, ...]
    parameters: dict[str, Any]
    shape: tuple[int, ...]
    dtype: DType


class _Document(NamedTuple):
    version: int
    inputs: tuple[Form, ...]
    constants: tuple[_Constant, ...]
    steps: tuple[_Step, ...]
    outputs: tuple[int, ...]
    arguments: PyTree
    results: PyTree


def to_document(recording: Recording) -> dict[str, Any]:
    """The constants must be on the host."""
    graph, constants, arguments, results = recording
    graph = without_custom_rules(graph)
    forms = graph.inputs[len(graph.inputs) - len(constants) :]
    document = _Document(
        FORMAT_VERSION,
        graph.inputs[: len(graph.inputs) - len(constants)],
        tuple(
            _Constant(*form, b64encode(array.astype(form.dtype).tobytes()).decode())
            for form, array in zip(forms, constants)
        ),
        tuple(_Step(p.name, operands, _parameters(p), *form) for p, operands, form in graph.steps),
        graph.outputs,
        arguments,
        results,
    )
    return dict(_write(document))


def _parameters(primitive: Primitive) -> dict[str, Any]:
    return {x.name: getattr(primitive, x.name) for x in fields(primitive) if x.compare}


def open_document(graph: Graph, results: PyTree) -> dict[str, Any]:
    """The document of a graph all of whose inputs will be given, one by one."""
    return to_document(Recording(graph, (), row(len(graph.inputs)), results))


def from_document(data: Any) -> Recording:
    version = data.get("version") if isinstance(data, dict) else None
    if version != FORMAT_VERSION:
        raise ProgramError(
            f"the program has version {reprlib.repr(version)}, "
            f"and this einfold reads version {FORMAT_VERSION}"
        )
    document: _Document = _read(_Document, data, "program")
    inputs = (*document.inputs, *(Form(shape, dtype) for shape, dtype, _ in document.constants))
    for number, form in enumerate(inputs):
        with _at("program"):
            require_possible(form, f"input {number}")
    forms, steps = list(inputs), []
    for number, step in enumerate(document.steps):
        steps.append(_checked_step(step, forms, f"program.steps[{number}]"))
        forms.append(steps[-1].form)
    _require_known(document.outputs, forms, "program.outputs")
    for name, count in (("arguments", len(document.inputs)), ("results", len(document.outputs))):
        if len(getattr(document, name).leaves_of(0, name, spreads=True)) != count:
            raise ProgramError(f"program.{name} must have a place for each of {count} array(s)")
    if document.arguments.kind is not tuple:
        raise ProgramError("program.arguments must be a tuple")
    graph = Graph(inputs, tuple(steps), document.outputs)
    constants = tuple(map(_decoded, document.constants))
    return Recording(graph, constants, document.arguments, document.results)


def _checked_step(step: _Step, forms: Sequence[Form], place: str) -> GraphStep:
    if step.primitive not in PRIMITIVES:
        raise ProgramError(f"{place} has the unknown primitive {reprlib.repr(step.primitive)}")
    kind = PRIMITIVES[step.primitive]
    types = {field.name: field.type for field in fields(kind) if field.compare}
    primitive = kind(*_read_members(types, step.parameters, f"{place}.parameters"))
    _require_known(step.operands, forms, f"{place}.operands")
    if not step.operands or kind.arity not in (None, len(step.operands)):
        raise ProgramError(f"{place}: {kind.name} does not take {len(step.operands)} operand(s)")
    with _at(place):
        form = checked_form(primitive, *(forms[number] for number in step.operands))
    if form != (step.shape, step.dtype):
        raise ProgramError(f"{place} claims {Form(step.shape, step.dtype)}, but gives {form}")
    return GraphStep(primitive, step.operands, form)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except EinfoldError as error:
        raise ProgramError(f"{place}: {error}") from None


def _require_known(numbers: Sequence[int], forms: Sequence[Form], place: str) -> None:
    for number in numbers:
        if not 0 <= number < len(forms):
            raise ProgramError(f"{place} names value {number}, but there are only {len(forms)} yet")


def _decoded(constant: _Constant) -> Array:
    try:
        array = np.frombuffer(b64decode(constant.data, validate=True), constant.dtype)
        # Kernels take a true element to be 1.
        return (array.view(np.uint8) > 0 if array.dtype == bool else array).reshape(constant.shape)
    except ValueError:
        raise ProgramError(
            f"a constant's data is not {Form(constant.shape, constant.dtype)} in base64"
        ) from None


def _write(value: Any) -> Any:
    if isinstance(value, PyTree):
        return write_pytree(value)
    if isinstance(value, np.dtype):
        if value.name not in _DTYPES:
            raise DTypeError(f"a program with dtype {value} cannot be written as JSON")
        return value.name
    if hasattr(value, "_asdict") or isinstance(value, dict):
        members = value if isinstance(value, dict) else value._asdict()
        return {name: _write(member) for name, member in members.items()}
    return list(map(_write, value)) if isinstance(value, tuple) else value


def _read(kind: Any, data: Any, place: str) -> Any:
    """JSON data as a value of the type `kind`."""
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if type(data) is float and data.is_integer():  # JSON has one kind of number.
        data = int(data)
    if origin is UnionType:  # Of a number or None, and one other type.
        plain = [part for part in parts if part is type(data)]
        return _read(plain[0] if plain else next(p for p in parts if p is not int), data, place)
    if origin is PyTree:
        return read_pytree(data, place)
    if origin is np.dtype and data in _DTYPES:
        return read_dtype(data)
    if hasattr(origin, "_fields"):
        return origin(*_read_members(origin.__annotations__, data, place))
    if origin is tuple and isinstance(data, list):
        kinds = parts[:1] * len(data) if ... in parts else parts
        if len(kinds) == len(data):
            return tuple(_read(k, x, f"{place}[{n}]") for n, (k, x) in enumerate(zip(kinds, data)))
    if origin is ByLabel and isinstance(data, dict):
        return ByLabel((k, _read_option(v, f"{place}.{k[:40]}")) for k, v in data.items())
    if type(data) is origin and (origin is not int or abs(data) < 2**63):
        return data
    expected = "list" if origin is tuple else origin.__name__
    raise ProgramError(f"{place} is {reprlib.repr(data)}, which is not a valid {expected}")


def _read_members(types: dict[str, Any], data: Any, place: str) -> list[Any]:
    if not isinstance(data, dict) or set(data) != set(types):
        raise ProgramError(f"{place} must be an object with just the members {list(types)}")
    return [_read(kind, data[name], f"{place}.{name}") for name, kind in types.items()]


def _read_option(data: Any, place: str) -> Any:
    return (
        _read(tuple[tuple[int, ...], ...], data, place) if isinstance(data, list | dict) else data
    )


def write_pytree(pytree: PyTree, depth: int = 0) -> Any:
    if pytree in (LEAF, NOTHING):
        return "array" if pytree == LEAF else None
    if not isinstance(pytree.kind, type):
        raise ProgramError("JSON holds no sparse result; return its data, or a dense array")
    if issubclass(pytree.kind, Packed):
        raise ProgramError("JSON holds quantized weights only as constants, not as arguments")
    if depth >= _DEEPEST_PYTREE:
        raise ProgramError(f"JSON holds arrays that are nested at most {_DEEPEST_PYTREE} deep")
    children = [write_pytree(child, depth + 1) for child in pytree.children]
    if pytree.kind is not dict:
        return {"tuple" if issubclass(pytree.kind, tuple) else "list": children}
    if not all(isinstance(key, str) for key in pytree.keys):
        raise ProgramError(f"JSON needs a dict's keys to be strings, not {list(pytree.keys)}")
    return {"dict": dict(zip(pytree.keys, children))}


def read_pytree(data: Any, place: str, depth: int = 0) -> PyTree:
    kind: type
    match data:
        case "array" | None:
            return LEAF if data else NOTHING
        case {"dict": dict(members)}:
            kind, keys, children = dict, tuple(members), list(members.values())
        case {"tuple": list(children)} | {"list": list(children)}:
            kind, keys = tuple if "tuple" in data else list, ()
        case _:
            raise ProgramError(f'{place} must be made of "array", null, tuple, list and dict')
    if depth >= _DEEPEST_PYTREE:
        raise ProgramError(f"{place} is nested more than {_DEEPEST_PYTREE} deep")
    return PyTree(kind, keys, tuple(read_pytree(child, place, depth + 1) for child in children))
