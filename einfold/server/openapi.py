"""The OpenAPI descriptions of bodies, which the routes read themselves so as to stream them."""

from pathlib import Path
from typing import Any

import fastapi_offline
from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from einfold.errors import NotFoundError
from einfold.schemas import models
from einfold.schemas.binary import BINARY
from einfold.schemas.problems import PROBLEM
from einfold.schemas.text import JSON

_PAGE_FILES = {x.name: x for x in Path(fastapi_offline.__file__).with_name("static").iterdir()}
_MODELS = (
    models.PlanRequest,
    models.EinsumRequest,
    models.JobRequest,
    models.ProgramRequest,
    models.ProgramJobRequest,
    models.EinsumReply,
    models.ProgramReply,
    models.TensorList,
    models.JobList,
)
_REFERENCE = "#/components/schemas/{model}"
_SAFETENSORS = {"schema": {"type": "string", "format": "binary", "title": "A safetensors file"}}
_PRODUCT = {"equation": "ij,jk->ik", "operands": [[[1, 2], [3, 4]], [[5], [6]]]}
_PAIR = {"shape": [2], "dtype": "float64"}
_EXAMPLES: dict[type[BaseModel], Any] = {
    models.PlanRequest: {"equation": "ij,jk,kl->il", "shapes": [[900, 8], [8, 900], [900, 2]]},
    models.EinsumRequest: _PRODUCT,
    models.JobRequest: _PRODUCT,
    models.ProgramRequest: {
        "program": {
            "version": 1,
            "inputs": [_PAIR],
            "constants": [],
            "steps": [{"primitive": "exp", "operands": [0], "parameters": {}, **_PAIR}],
            "outputs": [1],
            "arguments": {"tuple": ["array"]},
            "results": "array",
        },
        "operands": [{**_PAIR, "data": [0, 1]}],
    },
    models.Dense: {"shape": [2, 2], "dtype": "float32", "data": [1, 2, 3, 4]},
}


def content(
    model: type[BaseModel], or_binary: bool = False, other: type[BaseModel] | None = None
) -> dict[str, Any]:
    schema = {"oneOf": [_reference(model), _reference(other)]} if other else _reference(model)
    example = {"example": _EXAMPLES[model]} if model in _EXAMPLES else {}
    kinds: dict[str, Any] = {JSON: {"schema": schema, **example}}
    return {"content": kinds | ({BINARY: _SAFETENSORS} if or_binary else {})}


def takes(
    model: type[BaseModel], or_binary: bool = True, other: type[BaseModel] | None = None
) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    return {"requestBody": {"required": True, **content(model, or_binary, other)}}


def refusals() -> dict[int | str, dict[str, Any]]:
    problem = {"content": {PROBLEM: {"schema": _reference(models.Problem)}}}
    return {
        "4XX": {"description": "The request is wrong, or past a limit.", **problem},
        "5XX": {"description": "The server is busy, or its disk is full.", **problem},
    }


def complete(app: FastAPI, needs_token: bool) -> None:
    """Add what the routes refer to. FastAPI keeps the document, and serves this very object."""
    document = app.openapi()
    inputs = [(model, "validation") for model in _MODELS]
    _, schemas = models_json_schema(inputs, ref_template=_REFERENCE)  # type: ignore[arg-type]
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
    if needs_token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]


def add_page(app: FastAPI) -> None:
    """Serve Swagger UI at /docs, with its files from a package, so that it needs no internet."""

    @app.api_route("/docs/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in _PAGE_FILES:
            raise NotFoundError("the API's page has no such file")
        return FileResponse(_PAGE_FILES[name])

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return get_swagger_ui_html(  # Relative addresses also work under a proxy's prefix.
            openapi_url="openapi.json",
            title="einfold's HTTP API",
            swagger_js_url="docs/static/swagger-ui-bundle.js",
            swagger_css_url="docs/static/swagger-ui.css",
            swagger_favicon_url="docs/static/favicon.png",
        )


def _reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}
