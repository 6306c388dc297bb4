"""Every error that einfold raises on purpose. Each also derives from the class NumPy raises."""

_LONGEST_MESSAGE = 2000  # Characters. Logs keep messages, and so does a failed job.


class EinfoldError(Exception):
    """The root of einfold's errors."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*[_shortened(x) if isinstance(x, str) else x for x in arguments])


def _shortened(message: str) -> str:
    """The message without its middle, if it repeats a huge label, shape or equation."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]}…{message[-half:]}"


class EquationError(EinfoldError, ValueError):
    """The equation is malformed."""


class ShapeError(EinfoldError, ValueError):
    """The operands or `out` do not fit the equation."""


class DTypeError(EinfoldError, TypeError):
    """A dtype is unsupported, or a cast is not allowed."""


class ArgumentError(EinfoldError, TypeError):
    """An argument is unknown or of the wrong kind."""


class OptionError(EinfoldError, ValueError):
    """An option has a value that it does not take."""


class PathError(OptionError, RuntimeError):
    """A given path or plan does not fit the network."""


class IndexingError(EinfoldError, IndexError):
    """An index is out of range, or of a kind that cannot index."""


class AxisError(ShapeError, IndexError):
    """An array has no such axis."""


class TraceError(EinfoldError, TypeError):
    """A function cannot be traced or transformed: it branches on a traced value, makes an
    unsupported call, or needs a rule that a primitive lacks."""


class ProgramError(EinfoldError, ValueError):
    """A program's JSON is malformed, or of a later version."""


class DeviceError(EinfoldError, RuntimeError):
    """A device is missing or failed, or the operands are on different devices."""


class OutOfMemoryError(EinfoldError, MemoryError):
    """The result or the working memory does not fit the device."""

    def __new__(cls, *arguments: object) -> "OutOfMemoryError":
        # Dask unpickles errors through `__new__`, and `MemoryError`'s refuses this class.
        return Exception.__new__(cls, *arguments)


class ServiceError(EinfoldError):
    """The root of the errors that only a remote call raises."""


class RequestError(ServiceError, ValueError):
    """A request or a reply is malformed."""


class AccessError(ServiceError, PermissionError):
    """The server refused the token, the host name or the origin."""


class NotFoundError(ServiceError, KeyError):
    """There is no such tensor or job."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class LimitError(ServiceError):
    """The request is past one of the server's limits. `limit` is that setting's name."""

    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class MemoryLimitError(LimitError, OutOfMemoryError):
    """The contraction needs more memory than the server gives to all its work together."""


class OverloadError(LimitError):
    """The server is too busy now. Nothing was done, so the request can be sent again."""


class StorageError(ServiceError, OSError):
    """The server's disk is full or failed. What it held before is unchanged."""


class JobError(ServiceError, RuntimeError):
    """A job has no result: it is unfinished, was cancelled, or was interrupted too often."""


class NetworkError(ServiceError, ConnectionError):
    """The server could not be reached, or the connection broke."""


class DeadlineError(ServiceError, TimeoutError):
    """A timeout passed."""
