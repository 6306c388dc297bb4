"""Every error that einfold raises on purpose. Each also derives from the class NumPy raises."""


class EinfoldError(Exception):
    """The root of einfold's errors."""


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


class DeviceError(EinfoldError, RuntimeError):
    """A device is missing or failed, or the operands are on different devices."""


class OutOfMemoryError(EinfoldError, MemoryError):
    """The result or the working memory does not fit the device."""
