"""Parse: text or interleaved label lists become terms and an output. No shapes yet."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress, repeat
from numbers import Integral
from operator import add
from sys import getsizeof
from typing import Any, NamedTuple

from einfold.errors import ArgumentError, EquationError
from einfold.planner.brackets import Affine, BracketError, read_bracket

Term = tuple[Hashable, ...]
"""One name or `Affine` index per axis, with `...` standing for any number of axes."""
Groups = tuple[tuple[int, int], ...]
"""For each pair of parentheses in a term, the start and the stop of the names that it holds."""

_TOKEN = re.compile(
    r"(?P<letter>[A-Za-z0-9]|[^\x00-\x7f])"
    r"|(?P<comma>,)"
    r"|(?P<arrow>-\s*>)"
    r"|(?P<ellipsis>\.\s*\.\s*\.)"
    r"|(?P<bracket>\[[^][]*\])"
    r"|(?P<opening>\()"
    r"|(?P<closing>\))"
    r"|(?P<stray>\S)",
    re.ASCII,
)
_STRAY = {
    ".": "a '.' that is not part of '...'",
    "-": "a '-' that is not part of '->'",
    ">": "a '>' that is not part of '->'",
    "[": "a '[' that is never closed",
    "]": "a ']' that was never opened",
}
_TERM_BYTES = 64
_EXCERPT = 40  # Characters shown on each side of a mistake.


class Equation(NamedTuple):
    """An equation whose output is explicit."""

    terms: tuple[Term, ...]
    output: Term
    groups: tuple[Groups, ...] = ()
    """Those of each term and then of the output, or nothing if no axis is split. Without them this
    is the same equation for arrays that have an axis for each label."""

    @property
    def nbytes(self) -> int:
        """About how much memory it holds, or its text does. A name can be any length."""
        names = chain(self.output, *self.terms)
        tuples = len(self.terms) + sum(map(len, self.groups))
        return _TERM_BYTES * tuples + 2 * sum(map(getsizeof, names))

    def __str__(self) -> str:
        *inputs, output = map(spell, (*self.terms, self.output), self.groups or repeat(()))
        return f"{','.join(inputs)}->{output}"


def spell(names: Iterable[Hashable], groups: Groups = ()) -> str:
    """Names as an equation writes them: long ones and windows in brackets."""
    return "".join(_spellings(names, groups))


def _spellings(names: Iterable[Hashable], groups: Groups) -> list[str]:
    """Each name's text, with the parentheses that come before it, and then those at the end."""
    spellings = [*map(_spelling, names), ""]
    before = [""] * len(spellings)
    for start, stop in groups:
        before[start] += "("
        before[stop] += ")"
    return list(map(add, before, spellings))


def _spelling(name: Hashable) -> str:
    text = "..." if name is ... else str(name)
    is_bare = (len(text) == 1 or text == "...") and text != "_" and not isinstance(name, Affine)
    return text if is_bare else f"[{text}]"


def point_at(equation: Equation, name: Hashable, cause: str) -> str:
    """A message that shows the last axis that has this name."""
    text, column, found = str(equation), 0, 0
    terms = (*equation.terms, equation.output)
    for at, (term, groups) in enumerate(zip(terms, equation.groups or repeat(()))):
        *spellings, end = _spellings(term, groups)
        for each, spelling in zip(term, spellings):
            column += len(spelling)
            found = column - len(_spelling(each)) if each == name else found
        column += len(end) + len("->" if at == len(terms) - 2 else ",")
    return f"{cause}:{_excerpt(text, found)}"


def parse(text: str) -> Equation:
    """Read the string form, such as `"ij,jk->ik"`."""
    given, arrow, wanted = text.partition("->")
    if not (given.replace(",", "") + wanted).isalnum():
        return _parse_tokens(text)
    inputs = tuple(map(tuple, given.split(",")))  # Each character is a label.
    return Equation(inputs, tuple(wanted) if arrow else _implicit_output(inputs))


def _parse_tokens(text: str) -> Equation:
    terms: list[list[Hashable]] = [[]]
    groups: list[list[tuple[int, int]]] = [[]]
    is_explicit, last_window = False, None
    opened, start = None, 0  # The column of a '(' that is open, and the place of its first name.
    for token in _TOKEN.finditer(text):
        kind, spelling, column = token.lastgroup, token.group(), token.start()
        if kind == "stray":
            raise _mistake(text, column, _STRAY.get(spelling, f"{spelling!r} is not a label"))
        if kind == "opening":
            if opened is not None:
                raise _mistake(text, column, "parentheses cannot be nested")
            opened, start = column, len(terms[-1])
        elif kind == "closing":
            if opened is None:
                raise _mistake(text, column, "a ')' that was never opened")
            if len(terms[-1]) != start + 1 or terms[-1][start] is ...:  # `(i)` is just `i`.
                groups[-1].append((start, len(terms[-1])))
            opened = None
        elif kind in ("comma", "arrow"):
            if opened is not None:
                break
            if is_explicit:
                raise _mistake(text, column, f"{spelling!r} is not allowed in the output")
            is_explicit = kind == "arrow"
            terms.append([])
            groups.append([])
        elif kind == "ellipsis":
            if ... in terms[-1]:
                raise _mistake(text, column, "a second '...' in one term")
            if opened is not None and not is_explicit:
                raise _mistake(text, column, "only the output may have '...' in parentheses")
            terms[-1].append(...)
        elif kind == "letter":
            terms[-1].append(spelling)
        else:
            try:
                terms[-1].append(read_bracket(spelling[1:-1]))
            except BracketError as error:
                raise _mistake(text, column + 1 + error.column, error.cause) from None
            last_window = column if isinstance(terms[-1][-1], Affine) else last_window
    if opened is not None:
        raise _mistake(text, opened, "a '(' that is never closed")
    if last_window is not None and not is_explicit:
        raise _mistake(text, last_window, "an equation with a window needs '->' and an output")
    output = tuple(terms.pop()) if is_explicit else None
    inputs = tuple(map(tuple, terms))
    if output is None:
        output = _implicit_output(inputs)
        groups.append([])
    return Equation(inputs, output, tuple(map(tuple, groups)) if any(groups) else ())


def parse_interleaved(inputs: Sequence[Any], output: Sequence[Any]) -> Equation:
    """Read a list of labels for each operand, and one or none for the output."""
    if not inputs:
        raise EquationError("einsum needs an equation and at least one operand")
    terms = tuple(_read_labels(labels, f"operand {at}") for at, labels in enumerate(inputs))
    return Equation(
        terms, _read_labels(output[0], "the output") if output else _implicit_output(terms)
    )


def _read_labels(labels: Any, owner: str) -> Term:
    try:
        term = tuple(labels)
        if not set(map(type, term)) <= {int, str}:
            term = tuple(int(name) if isinstance(name, Integral) else name for name in term)
        hash(term)
    except TypeError:
        raise ArgumentError(
            f"the labels of {owner} must be a sequence of hashable values, not "
            f"{type(labels).__name__}; or else the first argument must be an equation string"
        ) from None
    if term.count(...) > 1:
        raise EquationError(f"a second '...' in the labels of {owner}")
    return term


def _implicit_output(terms: tuple[Term, ...]) -> Term:
    """The ellipsis, then the names that appear once, sorted."""
    is_alone: dict[Hashable, bool] = {}
    for name in chain(*terms):
        is_alone[name] = name not in is_alone
    ellipsis = (...,) if is_alone.pop(..., None) is not None else ()
    once: list[Any] = list(compress(is_alone, is_alone.values()))
    if not any(all(isinstance(name, kind) for name in once) for kind in (str, int)):
        raise EquationError(
            "labels that are not all strings or all integers have no order: give the output"
        )
    return (*ellipsis, *sorted(once))


def _mistake(text: str, column: int, cause: str) -> EquationError:
    return EquationError(f"{cause}, at column {column + 1}:{_excerpt(text, column)}")


def _excerpt(text: str, column: int) -> str:
    start = max(0, column - _EXCERPT)
    excerpt = "".join(c if c.isprintable() else " " for c in text[start : column + _EXCERPT])
    return f"\n  {excerpt}\n  {' ' * (column - start)}^"
