"""What drafts need of each dtype: where its kernels are, and the figures that go with them."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain

import numpy as np

from einfold.executor.backend import Shortcut
from einfold.executor.cpu import loader
from einfold.executor.cpu.records import TILES_ROW, Kit, Label, Pair, size_of
from einfold.executor.cpu.tables import Table
from einfold.executor.host import cache_bytes, instruction_set, worker_count
from einfold.planner.cpu.blocking import RIGHT_SHARE
from einfold.planner.cpu.costs import best_tile
from einfold.planner.cpu.light import LIGHT_DTYPES
from einfold.planner.cpu.machine import pack_name, tile_name, tile_shapes
from einfold.planner.dtypes import DType

_LONG = 960  # A side that every tile divides, for asking which tile is best.
_kits = np.zeros((len(LIGHT_DTYPES), len(Kit._fields)), np.int64)
_kits_address = _kits.ctypes.data
_tile_tables: list[Table] = []  # The kits point to them.


def bind_draft(ranks: tuple[int, int, int], groups: Sequence[Sequence[Sequence[int]]]) -> Shortcut:
    """The draft for tensors of these ranks, with a `Label` for each label of each group."""
    runtime = loader.runtime()
    bounds = accumulate((size_of(Label) * len(group) for group in groups), initial=size_of(Pair))
    head = Pair._make((*ranks, *bounds, _kits_address, runtime.allocator))
    words = np.array([*head, *chain.from_iterable(chain.from_iterable(groups))], np.int64)
    return runtime.bind("draft", words, worker_count)


@cache
def admit(dtype: DType) -> None:
    """Let drafts take a light dtype."""
    isa = instruction_set()

    def tiles(kind: str, widest: int) -> Table:
        rows = np.zeros((widest, TILES_ROW), np.int64)
        for height, width in tile_shapes(isa, dtype, kind):
            if width <= widest:
                rows[width - 1, 0] = max(rows[width - 1, 0], height)
                rows[width - 1, height] = loader.kernel_address(
                    isa, dtype, tile_name(kind, height, width)
                )
        return np.append(widest, rows)

    _, (_, widest) = best_tile("outer", isa, dtype, 1, _LONG, _LONG, _LONG)
    scalar, outer = tiles("scalar", 1), tiles("outer", widest)
    _tile_tables.extend((scalar, outer))
    packs = {
        method: loader.kernel_address(isa, dtype, pack_name(method, inward=True))
        for method in ("copy", "transpose", "gather")
    }
    _kits[LIGHT_DTYPES.index(dtype.char)] = Kit(
        id(np.dtype(dtype.char)),
        dtype.itemsize,
        2 if dtype.kind == "c" else 1,
        isa.lanes(dtype),
        int(cache_bytes() * RIGHT_SHARE),
        scalar_tiles=scalar.ctypes.data,
        outer_tiles=outer.ctypes.data,
        **packs,
    )
