"""From the text of a request to checked records. A large text is decoded in a worker process."""

import reprlib
from collections import Counter
from typing import Any, NamedTuple

from pydantic import BaseModel

from einfold.adapters.compiling import read_dtypes
from einfold.engine.factors import sole_alpha
from einfold.errors import ArgumentError, DTypeError, RequestError, ShapeError
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation, parse, parse_interleaved
from einfold.schemas import models
from einfold.schemas.binary import read_header
from einfold.schemas.forms import HostTensor, TensorForm, checked_form, form_of, wire_dtype
from einfold.schemas.names import Reference, checked_name
from einfold.schemas.sparse import SparseForm, checked_sparse_form
from einfold.schemas.text import (
    NON_FINITE,
    Text,
    array_from_flat,
    array_from_lists,
    read_json,
    read_number,
    write_json,
)
from einfold.server.programs import ProgramSpec, read_program, require_allowed
from einfold.server.settings import Settings
from einfold.server.spec import ContractionSpec


class BodyTensors(NamedTuple):
    """The tensors that a request brings. They are numbered in this order."""

    streamed: list[TensorForm]
    """The tensors whose bytes are still to be read from the body."""
    inline: list[HostTensor]
    """The tensors that were written in JSON."""

    @property
    def forms(self) -> list[TensorForm]:
        return self.streamed + list(map(form_of, self.inline))


class DecodedRequest(NamedTuple):
    """A request to contract, or to run a program."""

    spec: ContractionSpec | ProgramSpec
    """Its forms are still empty, since those of resident tensors are not known here."""
    operands: list[int | Reference]
    """Each is the number of one of `tensors`, or a resident tensor."""
    into: list[Reference | None]
    """For each output, where it is stored, or None if it is returned."""
    tensors: BodyTensors
    name: str | None
    """Of a job."""


def decode_plan(text: Text, settings: Settings) -> ContractionSpec:
    document = read_json(text, "the body", settings.max_nesting)
    request = models.validate(models.PlanRequest, document, "the request")
    count = len(request.shapes)
    spec = _read_spec(request, count, settings)
    names = [request.dtypes] if isinstance(request.dtypes, str) else request.dtypes
    for name in names or ():
        wire_dtype(name)  # NumPy knows more names than the wire does.
    dtypes = read_dtypes(request.dtypes, count, spec.dtype)
    if request.entries is not None and len(request.entries) != count:
        raise ShapeError(f"entries has {len(request.entries)} members, for {count} operand(s)")
    forms = tuple(
        Form(tuple(shape), dtype) if entries is None else SparseForm(tuple(shape), dtype, entries)
        for shape, dtype, entries in zip(request.shapes, dtypes, request.entries or [None] * count)
    )
    for at, form in enumerate(forms):
        if isinstance(form, SparseForm):
            checked_sparse_form(form.shape, form.format, form.parts, f"operand {at}")
    return spec._replace(forms=forms)


def decode_call(
    text: Text, settings: Settings, is_binary: bool, model: type[BaseModel]
) -> DecodedRequest:
    """The request in `text`, which is a JSON body or the header of a binary one."""
    attached: dict[str, TensorForm] = {}
    if is_binary:
        attached, document = read_header(text, settings.max_nesting)
        if document is None:
            raise RequestError("the safetensors metadata has no key 'einfold' with the request")
    else:
        document = read_json(text, "the body", settings.max_nesting)
    if model is models.JobRequest and isinstance(document, dict) and "program" in document:
        model = models.ProgramJobRequest
    request: Any = models.validate(model, document, "the request")
    spec: ContractionSpec | ProgramSpec
    count = len(request.operands)
    if issubclass(model, models.ProgramRequest):
        spec, constants = read_program(request.program, count, request.model_extra, settings)
    else:
        spec, constants = _read_spec(request, count, settings), ()
    numbers = {key: number for number, key in enumerate(attached)}
    operands: list[int | Reference] = []
    inline: list[HostTensor] = []
    for position, operand in enumerate(request.operands):
        owner = f"operand {position}"
        if isinstance(operand, dict) and "ref" in operand:
            operands.append(_reference(models.validate(models.Resident, operand, owner)))
        elif isinstance(operand, dict) and "tensor" in operand:
            key = models.validate(models.Attached, operand, owner).tensor
            if key not in numbers:
                raise RequestError(f"{owner} is tensor {reprlib.repr(key)}, which the body lacks")
            operands.append(numbers[key])
        elif isinstance(operand, str) and operand not in NON_FINITE:
            raise DTypeError(
                f"{owner} is the text {reprlib.repr(operand)}; if that is the name of a resident "
                f'tensor, give it as {{"ref": {write_json(operand)}}}'
            )
        else:
            operands.append(len(attached) + len(inline))
            dtype = spec.graph.inputs[position].dtype if isinstance(spec, ProgramSpec) else None
            inline.append(_read_array(operand, owner, dtype))
    for constant in constants:
        operands.append(len(attached) + len(inline))
        inline.append(constant)
    is_job = issubclass(model, models.JobRequest | models.ProgramJobRequest)
    name = checked_name(request.name, "a job") if is_job and request.name is not None else None
    tensors = BodyTensors(list(attached.values()), inline)
    return DecodedRequest(spec, operands, _read_into(request.into, spec), tensors, name)


def decode_tensor(text: Text, settings: Settings, is_binary: bool) -> BodyTensors:
    """The one tensor of an upload."""
    if not is_binary:
        document = read_json(text, "the body", settings.max_nesting)
        return BodyTensors([], [_read_array(document, "the tensor")])
    forms = read_header(text, settings.max_nesting).forms
    if len(forms) != 1:
        raise RequestError(f"the body must hold one tensor, not {len(forms)}")
    return BodyTensors(list(forms.values()), [])


def _reference(given: str | models.Resident) -> Reference:
    name, owner = (given, None) if isinstance(given, str) else (given.ref, given.owner)
    return Reference(checked_name(name), owner)


def _read_into(given: Any, spec: ContractionSpec | ProgramSpec) -> list[Reference | None]:
    if isinstance(spec, ContractionSpec):
        given = [given]
    elif given is None:
        given = [None] * len(spec.graph.outputs)
    elif len(given) != (count := len(spec.graph.outputs)):
        raise ArgumentError(f"into has {len(given)} name(s), but the program has {count} output(s)")
    into = [None if each is None else _reference(each) for each in given]
    for name, count in Counter(each.name for each in into if each).items():
        if count > 1:
            raise ArgumentError(f"into gives the name {name!r} to {count} outputs")
    return into


def _read_array(operand: Any, owner: str, dtype_of_lists: DType | None = None) -> HostTensor:
    if not isinstance(operand, dict):
        return array_from_lists(operand, owner, dtype_of_lists)
    if "indices" in operand:
        return _read_sparse(models.validate(models.Sparse, operand, owner), owner)
    dense = models.validate(models.Dense, operand, owner)
    form = checked_form(dense.shape, wire_dtype(dense.dtype), owner)
    return array_from_flat(dense.data, form, owner)


def _read_sparse(given: models.Sparse, owner: str) -> HostTensor:
    dtypes = [*[wire_dtype("int64")] * len(given.indices), wire_dtype(given.dtype)]
    lists = [*given.indices, given.data]
    forms = [Form((len(numbers),), dtype) for numbers, dtype in zip(lists, dtypes)]
    form = checked_sparse_form(tuple(given.shape), given.format, forms, owner)
    return form.array_of([array_from_flat(*each, owner) for each in zip(lists, forms)])


def _read_spec(
    request: models.PlanRequest | models.EinsumRequest, count: int, settings: Settings
) -> ContractionSpec:
    """The spec without its forms. The checks come in the order of a local call's."""
    settings.require("max_operands", count, "the request has {} operands")
    equation = _read_equation(request.equation, count, settings)
    given = dict(request.model_extra or {})
    alpha, is_scaled = None, False
    if isinstance(request, models.EinsumRequest):
        factors = read_number(request.alpha, "alpha"), read_number(given.pop("beta", 0), "beta")
        alpha, is_scaled = sole_alpha(*factors), request.scaled
        if is_scaled and (alpha is not None or request.into is not None):
            raise ArgumentError(
                "a scaled result has a scale of its own, so it takes no alpha or into"
            )
    options = read_options_and_strategy(given)
    if options.progress:
        raise ArgumentError("progress cannot cross the wire; submit a job, and ask how far it is")
    backend = settings.backend if options.backend == "auto" else options.backend
    options = options._replace(backend=backend)
    require_allowed(options._asdict(), count, settings)
    dtype = None if request.dtype is None else wire_dtype(request.dtype)
    return ContractionSpec(equation, (), dtype, options, alpha, is_scaled)


def _read_equation(
    given: str | models.Interleaved, count: int, settings: Settings
) -> str | Equation:
    subject = "the equation's length is {}"
    if isinstance(given, str):
        settings.require("max_equation_length", len(given), subject)
        parse(given)
        return given
    terms = [*given.terms, given.output]
    settings.require("max_equation_length", sum(map(len, terms)), subject)
    if len(given.terms) != count:
        raise ShapeError(f"the equation has {len(given.terms)} operand(s), but {count} were given")
    *inputs, output = ([... if label is None else label for label in term] for term in terms)
    return parse_interleaved(inputs, [output])
