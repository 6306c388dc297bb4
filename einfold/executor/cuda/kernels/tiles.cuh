// What the two tiled kernels share. Each first defines its tile's sizes, its grid of warps, and
// `LeftTile` and `RightTile`.

#include "products.cuh"

constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS, WARP_COLUMNS = TILE_COLUMNS / COLUMN_WARPS;
using Product = WarpProduct<UNIT, LeftTile, RightTile, WARP_ROWS, WARP_COLUMNS>;

// Takes the fastest digit off a block's number.
DEVICE unsigned take_digit(unsigned& number, unsigned base) {
    const unsigned digit = number % base;
    number /= base;
    return digit;
}

// Rows that are `period` apart in a tile are neighbours in the result. This puts them side by side.
DEVICE int row_in_result_order(unsigned n, unsigned period) {
    if (period == 1) return n;
    const unsigned runs = TILE_ROWS / period;
    return n < runs * period ? n % runs * period + n / runs : n;
}
