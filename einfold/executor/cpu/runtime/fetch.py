"""Fetching the next block into the cache, a few lines before each tile of this one.

Hardware prefetchers follow only a few long streams, and only while those are being read. This
follows any footprint, and keeps main memory busy during the arithmetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from einfold.executor.cpu.emit import Function, Word
from einfold.executor.cpu.records import Field, Footprint, bytes_of
from einfold.native.words import WORD
from einfold.planner.cpu.machine import CACHE_LINE

_ONE_LINE = 256  # Credit is counted in fractions of a line, since a tile may be due less than one.
_LEAST_CREDIT = 8 * _ONE_LINE  # Fewer lines are not worth a call.


class _Fetcher(NamedTuple):
    """A `_Source` for each tensor to fetch follows it, and then one of zeros."""

    function: Field
    credit: Field
    credit_per_tile: Field
    line: Field
    run_end: Field
    source: Field


class _Source(NamedTuple):
    run: Field
    runs_end: Field
    base: Field
    run_bytes: Field


FETCHER_BYTES = bytes_of(_Fetcher) + 4 * bytes_of(_Source)


def start_fetching(
    f: Function,
    fetcher: Word,
    program: Word,
    wanted: Sequence[tuple[Word, Word]],
    tiles: Word | int,
) -> Word:
    """Spread footprints, each with its tensor's address, over `tiles`. A footprint of 0 is skipped.

    Returns the fetcher, or 0 if there is nothing to fetch.
    """
    first = fetcher + bytes_of(_Fetcher)
    source, lines = f.variable(first), f.variable(0)
    for at_footprint, base in wanted:
        with f.when(at_footprint):
            footprint = f.read(Footprint, program + at_footprint)
            runs = program + footprint.runs, program + footprint.runs_end
            f.write(source.value, _Source(*runs, base, footprint.run_bytes))
            source.value += bytes_of(_Source)
            lines.value += footprint.lines
    with f.when(lines.value):
        f.write(source.value, _Source(0, 0, 0, 0))
        per_tile = lines.value * _ONE_LINE // tiles + 1
        f.write(fetcher, _Fetcher(f.address_of("fetch"), _LEAST_CREDIT, per_tile, 0, 0, first))
    return f.select(lines.value, fetcher, 0)


def fetch_a_share(f: Function, fetcher: Word) -> None:
    """What each tile does first."""
    with f.when(fetcher):
        state = f.read(_Fetcher, fetcher)
        credit = state.credit + state.credit_per_tile
        f.store(f.fields(_Fetcher, fetcher).credit, credit)
        with f.when(credit >= _LEAST_CREDIT):
            f.call(state.function, fetcher)


def emit_fetch(module: ir.Module) -> None:
    """`fetch(fetcher)` spends the credit."""
    f = Function(module, "fetch", 1)
    (fetcher,) = f.arguments
    state, fields = f.read(_Fetcher, fetcher), f.fields(_Fetcher, fetcher)
    line, run_end = f.variable(state.line), f.variable(state.run_end)
    for _ in f.range(0, state.credit // _ONE_LINE):
        with f.when(line.value >= run_end.value):
            at_source = f.load(fields.source)
            source = f.read(_Source, at_source)
            with f.when(source.run.equals(0)):
                f.write(fetcher, _Fetcher(0, 0, 0, 0, 0, 0))
                f.leave()
            start = source.base + f.load(source.run)
            line.value, run_end.value = start & -CACHE_LINE, start + source.run_bytes
            f.store(f.fields(_Source, at_source).run, source.run + WORD)
            with f.when((source.run + WORD).equals(source.runs_end)):
                f.store(fields.source, at_source + bytes_of(_Source))
        f.prefetch(line.value)
        line.value += CACHE_LINE
    f.store(fields.credit, state.credit % _ONE_LINE)
    f.store(fields.line, line.value)
    f.store(fields.run_end, run_end.value)
    f.leave()
