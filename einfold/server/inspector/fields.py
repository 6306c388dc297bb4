"""From the text in the page's fields to the spec that `/v1/plan` would decode."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from einfold.errors import EinfoldError, ShapeError
from einfold.planner.bind import Shape
from einfold.planner.parse import Equation
from einfold.schemas import notation
from einfold.schemas.models import validate
from einfold.schemas.text import Text, read_json, write_json
from einfold.server.decode import decode_plan
from einfold.server.settings import Settings
from einfold.server.spec import ContractionSpec


class Fields(BaseModel):
    """Each is the text that was typed or chosen."""

    model_config = ConfigDict(strict=True, extra="forbid")

    equation: str
    shapes: str
    sizes: str = ""
    entries: str = ""
    """How many each sparse operand stores."""
    dtype: str = "float64"
    semiring: str = "sum-product"
    boundary: str = "zero"
    optimize: str = ""
    """A strategy's name, a path, or a plan's JSON."""
    minimize: str = "time"
    memory_limit: str = ""


class Mistake(NamedTuple):
    field: str | None
    """The one that is to blame, if that is known."""
    error: EinfoldError


class Reading(NamedTuple):
    """As much as could be read of the fields."""

    equation: Equation | None
    typed: notation.Typed
    """The shapes and sizes that were typed, without any that follow from them."""
    outcome: ContractionSpec | Mistake


def read_fields(text: Text, settings: Settings) -> Reading:
    fields = validate(Fields, read_json(text, "the body", settings.max_nesting), "the request")
    for name, value in fields:
        settings.require("max_equation_length", len(value), f"the length of {name} is {{}}")
    equation, typed = None, notation.Typed([], {})
    field: str | None = "equation"
    try:
        equation = notation.read_equation(fields.equation)
        field = "sizes"
        sizes = notation.read_sizes(fields.sizes)
        field = "shapes"
        typed = notation.read_shapes(fields.shapes)
        typed = typed._replace(sizes=notation.joined_sizes(typed.sizes, sizes))
        shapes, sizes = typed if typed.shapes else notation.shapes_by_label(equation, typed.sizes)
        _require_one_each(equation, shapes)
        field = "entries"
        entries = notation.read_entries(fields.entries, equation)
        field = None
        request = write_json(_plan_request(fields, shapes, sizes, settings) | {"entries": entries})
        return Reading(equation, typed, decode_plan(request.encode(), settings))
    except EinfoldError as error:
        return Reading(equation, typed, Mistake(field, error))


def decode_fields(text: Text, settings: Settings) -> ContractionSpec:
    outcome = read_fields(text, settings).outcome
    if isinstance(outcome, Mistake):
        raise outcome.error
    return outcome


def _require_one_each(equation: Equation, shapes: list[Shape]) -> None:
    wanted, given = len(equation.terms), len(shapes)
    if wanted != given:
        raise ShapeError(
            f"the equation has {wanted:,} operand{'s' * (wanted != 1)}, but "
            f"{given:,} {'shape was' if given == 1 else 'shapes were'} read"
            + "; a scalar's shape is ()"
            * (given < wanted and () in equation.terms)
        )


def _plan_request(
    fields: Fields, shapes: list[Shape], sizes: dict[str, int], settings: Settings
) -> dict[str, Any]:
    strategy = fields.optimize.strip() or "auto"
    return {
        "equation": fields.equation,
        "shapes": shapes,
        "dtypes": fields.dtype,
        "sizes": sizes,
        "semiring": fields.semiring,
        "boundary": notation.read_boundary(fields.boundary),
        "optimize": read_json(strategy.encode(), "the plan", settings.max_nesting)
        if strategy.startswith("{")
        else notation.read_optimize(strategy),
        "minimize": fields.minimize,
        "memory_limit": fields.memory_limit.strip() or None,
        "order": "C",  # As the server runs it.
    }
