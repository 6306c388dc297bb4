"""Errors as RFC 9457 problem documents, and back."""

from collections.abc import Mapping
from typing import Any

from einfold import errors

PROBLEM = "application/problem+json"

_PREFIX = "urn:einfold:problem:"
# The names are part of the API. An error is reported as the nearest of its classes that is here.
_KINDS: dict[type[errors.EinfoldError], tuple[str, int, str]] = {
    errors.EquationError: ("equation", 422, "The equation is malformed"),
    errors.ShapeError: ("shape", 422, "The shapes do not fit"),
    errors.DTypeError: ("dtype", 422, "A dtype or a value is not supported"),
    errors.ArgumentError: ("argument", 422, "An argument is unknown or of the wrong kind"),
    errors.OptionError: ("option", 422, "An option has a wrong value"),
    errors.PathError: ("path", 422, "The path or plan does not fit"),
    errors.IndexingError: ("index", 422, "An index is out of range"),
    errors.ProgramError: ("program", 422, "The program is malformed"),
    errors.DeviceError: ("device", 422, "The device is missing or failed"),
    errors.OutOfMemoryError: ("out-of-memory", 413, "The device ran out of memory"),
    errors.RequestError: ("request", 400, "The request is malformed"),
    errors.AccessError: ("access", 403, "Access is refused"),
    errors.NotFoundError: ("not-found", 404, "Not found"),
    errors.DeadlineError: ("deadline", 408, "The body came too slowly"),
    errors.JobError: ("job", 409, "The job has no result"),
    errors.LimitError: ("limit", 413, "The request is past a limit"),
    errors.MemoryLimitError: ("memory-limit", 413, "The request needs too much memory"),
    errors.OverloadError: ("overload", 503, "The server is busy"),
    errors.StorageError: ("storage", 507, "The server's disk is full or failed"),
    errors.EinfoldError: ("internal", 500, "The server failed"),
}
_CLASSES = {_PREFIX + name: kind for kind, (name, _, _) in _KINDS.items()}


def problem_of(error: errors.EinfoldError, status: int | None = None) -> dict[str, Any]:
    """The document for an error. `status` replaces the usual one of its class."""
    name, usual, title = next(_KINDS[kind] for kind in type(error).__mro__ if kind in _KINDS)
    problem = {"type": _PREFIX + name, "title": title, "status": status or usual}
    limit = {"limit": error.limit} if isinstance(error, errors.LimitError) else {}
    return {**problem, "detail": str(error), **limit}


def error_of(problem: Mapping[str, Any]) -> errors.EinfoldError:
    """The error that a document reports. A later server may have kinds that are not known here."""
    kind = _CLASSES.get(problem.get("type", ""), errors.EinfoldError)
    detail = problem.get("detail") or problem.get("title", "")
    if issubclass(kind, errors.LimitError):
        return kind(detail, problem.get("limit", ""))
    return errors.ServiceError(detail) if kind is errors.EinfoldError else kind(detail)
