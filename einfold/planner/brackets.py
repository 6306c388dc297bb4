"""What a pair of brackets holds: a long name, or an affine index such as `2*x+k-1`."""

import re
from typing import NamedTuple

SPACE = " \t\n\r\f\v"
_PIECE = re.compile(r"[-+*]|[^-+*\s]+", re.ASCII)
_MOST_DIGITS = 18  # So that it fits 64 bits.


class Affine(NamedTuple):
    """The index of a window: `offset`, plus each name times its coefficient."""

    terms: tuple[tuple[str, int], ...]
    offset: int

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.terms)

    def sorted(self) -> "Affine":
        """The same for any order of writing."""
        return Affine(tuple(sorted(self.terms)), self.offset)

    def __str__(self) -> str:
        signs = {1: "+", -1: "-"}
        text = "".join(f"{signs.get(times, f'{times:+}*')}{name}" for name, times in self.terms)
        text = text.removeprefix("+")
        if self.offset or not text or text.isidentifier():
            text += f"{self.offset:+}"
        return text.removeprefix("+")


class BracketError(Exception):
    """A mistake, and where in the text it is."""

    def __init__(self, column: int, cause: str) -> None:
        self.column, self.cause = column, cause


def read_bracket(text: str) -> str | Affine:
    """Read the text between the brackets."""
    if (name := text.strip(SPACE)).isidentifier():
        return name
    pieces = [(piece.start(), piece.group()) for piece in _PIECE.finditer(text)]
    if not pieces:
        raise BracketError(-1, "brackets must hold a name, such as [batch], or an index")
    if pieces[0][1] not in "+-":
        pieces.insert(0, (0, "+"))
    pieces.append((len(text), ""))

    products: list[tuple[str, int]] = []  # A constant has the name "".
    for (sign_column, sign), (column, factor) in zip(pieces[::2], pieces[1::2]):
        if sign not in ("+", "-", "*"):
            raise BracketError(sign_column, "'+', '-' or '*' is missing here")
        name, times = products.pop() if sign == "*" else ("", int(f"{sign}1"))
        if factor.isidentifier():
            if name:
                raise BracketError(column, "an index cannot multiply two labels")
            name = factor
        else:
            times *= _read_integer(factor, column)
        if abs(times) >= 10**_MOST_DIGITS:
            raise BracketError(column, f"a number in an index may have {_MOST_DIGITS} digits")
        products.append((name, times))
    sums = dict.fromkeys((name for name, _ in products), 0)
    for name, times in products:
        sums[name] += times
    offset = sums.pop("", 0)
    return Affine(tuple(sums.items()), offset)


def _read_integer(text: str, column: int) -> int:
    if text.isascii() and text.isdigit():
        return int(text.lstrip("0")[: _MOST_DIGITS + 1] or 0)
    if text in ("", "+", "-", "*"):
        raise BracketError(column, "a name or an integer is missing here")
    if glued := re.fullmatch(r"([0-9]+)([^\W\d]\w*)", text[:40]):
        raise BracketError(column, f"'*' must be written out, as in {'*'.join(glued.groups())}")
    raise BracketError(column, f"{text[:40]!r} is neither a name nor an integer")
