"""The JSON documents of the HTTP API. Their docstrings appear on the OpenAPI page."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, ValidationError

from einfold.errors import RequestError
from einfold.options import CHOICES, Options


def _whole(value: Any) -> Any:
    """A whole float as an integer, since some languages write every 2 in JSON as 2.0."""
    return int(value) if type(value) is float and value.is_integer() else value


Length = Annotated[int, Field(lt=2**63), BeforeValidator(_whole)]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Dense(_Strict):
    """A tensor with flat, row-major data. Complex elements are `[re, im]` pairs, and values that
    are not finite are `"nan"`, `"inf"` and `"-inf"`."""

    shape: list[Length]
    dtype: str
    data: list[Any]


class Sparse(Dense):
    """A sparse tensor, whose `data` are its stored values. Entries with the same indices add up."""

    indices: list[list[Any]] = Field(
        description="For each axis, each entry's index. The axis that `csr` or `csc` compresses "
        "has its pointers instead."
    )
    format: Literal["coo", "csr", "csc"] = "coo"


class Resident(_Strict):
    """A tensor that is stored on the server."""

    ref: str
    owner: str | None = Field(None, description="Whose it is, if another owner has shared it.")


class Attached(_Strict):
    """A tensor of a safetensors body, by its key."""

    tensor: str


class Interleaved(_Strict):
    """An equation as lists of labels, in which `null` is the ellipsis."""

    terms: list[list[int | str | None]]
    output: list[int | str | None]


Operand = SkipValidation[Dense | Sparse | Resident | Attached | list[Any] | float]
"""Operands are checked one at a time, so that an error names the operand and its intended form."""


class _Call(_Strict):
    # The library checks the options, so that its errors are those of a local call.
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra=lambda schema: schema["properties"].update(
            {"optimize": {"description": "A strategy's name, a bool, a path or a plan."}},
            time_limit={"type": "number", "description": "Seconds of search."},
            seed={"type": "integer", "description": "The search's seed."},
            memory_limit={"description": "Bytes of working memory, or a size such as `2GiB`."},
            max_size={"type": "integer", "description": "Elements in the largest intermediate."},
            conjugate={"type": "array", "description": "Positions of operands to conjugate."},
            **{
                name: {"enum": list(choices), "default": Options._field_defaults[name]}
                for name, choices in CHOICES.items()
            },
        ),
    )

    equation: str | Interleaved
    dtype: str | None = Field(None, description="The dtype of the arithmetic and the result.")


class PlanRequest(_Call):
    """A contraction of C-ordered operands, of which only the shapes are given."""

    shapes: list[list[Length]]
    dtypes: str | list[str] | None = Field(
        None, description="One for all operands, or one each. By default `dtype`, or else float64."
    )
    entries: list[Annotated[Length, Field(ge=0, lt=2**56)] | None] | None = Field(
        None, description="For each operand, how many entries it stores, or `null` if it is dense."
    )


class EinsumRequest(_Call):
    """A contraction. An operand may also be a number or a nested list of real numbers."""

    operands: list[Operand]
    alpha: Any = Field(1, description="A factor of the result: a number or an `[re, im]` pair.")
    into: str | Resident | None = Field(None, description="Store the result under this name.")
    scaled: bool = Field(False, description="Give a mantissa and an exponent of two.")


class ProgramRequest(_Strict):
    """A program and an operand for each of its inputs. Any other member is an option for each of
    its einsums that does not set it."""

    model_config = ConfigDict(extra="allow")

    program: dict[str, Any] = Field(description="The object that `Program.to_json` writes.")
    operands: list[Operand]
    into: list[str | Resident | None] | None = Field(
        None, description="For each output, the name to store it under, or `null` to return it."
    )


class JobRequest(EinsumRequest):
    """A contraction to run later."""

    name: str | None = Field(None, description="For people to know the job by.")


class ProgramJobRequest(ProgramRequest):
    """A program to run later."""

    name: str | None = Field(None, description="For people to know the job by.")


class TensorInfo(BaseModel):
    name: str
    shape: list[int]
    dtype: str
    nbytes: int
    entries: int | None = Field(None, description="How many it stores, if it is sparse.")
    format: str | None = Field(None, description="If it is sparse: `coo`, `csr` or `csc`.")
    index_dtype: str | None = Field(None, description="If it is sparse: `int32` or `int64`.")
    owner: str | None = Field(None, description="Its owner. Only a shared tensor has this member.")


class ProgramReply(BaseModel):
    outputs: list[Dense | TensorInfo]


class EinsumReply(BaseModel):
    result: Dense | Sparse
    exponent: int | None = Field(
        None, description="If `scaled`: the value is result * 2**exponent."
    )


class TensorList(BaseModel):
    tensors: list[TensorInfo]


class Problem(BaseModel):
    """An error, as in RFC 9457. `type` is stable, and `detail` names the cause."""

    type: str
    title: str
    status: int
    detail: str
    limit: str | None = Field(None, description="The setting that the request is past.")


class JobInfo(BaseModel):
    id: str
    name: str | None
    state: JobState
    fraction: float = Field(description="The share of the multiply-adds that are done.")
    slices_done: int
    slice_count: int = Field(description="As in its plan, so 1 if it is not sliced.")
    elapsed_seconds: float = Field(description="How long it has run, in all its attempts.")
    remaining_seconds: float | None = Field(description="An estimate, once its pace is known.")
    attempts: int = Field(description="How many times it has been started.")
    order: str = Field(description="The layout that was asked for. The wire is always row-major.")
    submitted_at: float = Field(description="Seconds since 1970, like `expires_at`.")
    expires_at: float | None
    error: Problem | None


class JobList(BaseModel):
    jobs: list[JobInfo]
    next: float | None = Field(description="The `before` of the next page, if there is one.")


_Model = TypeVar("_Model", bound=BaseModel)


def validate(model: type[_Model], document: Any, owner: str) -> _Model:
    """The document as a model, or an error that says where it first differs."""
    if not isinstance(document, dict):
        raise RequestError(f"{owner} must be a JSON object")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(str(part)[:80] for part in first["loc"])
        raise RequestError(f"in {owner}, {place}: {first['msg']}") from None
