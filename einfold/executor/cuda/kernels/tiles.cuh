// Products of tiles in shared memory. A kernel first defines its tile's sizes, its grid of warps, and
// `LeftTile` and `RightTile`, whose `at` gives the place of a row or column at a term.

constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS, WARP_COLUMNS = TILE_COLUMNS / COLUMN_WARPS;
// A warp's lanes form a grid of 8 rows by 4 columns, and each holds this many sums.
constexpr int HELD_ROWS = WARP_ROWS / 8, HELD_COLUMNS = WARP_COLUMNS / 4;
constexpr int TERMS_PER_STEP = 4;
constexpr int VECTOR = 16 / sizeof(Value);
using Sums = Sum[HELD_ROWS][HELD_COLUMNS];

// Unless `valid`, it reads nothing and writes the semiring's zeros, whose product adds nothing.
template <int WIDTH, class Stored>
DEVICE void fetch(Value* target, const Stored* source, bool valid) {
    if (!ZERO_IS_BLANK && !valid) {
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) target[n] = zero();
    } else if constexpr (HAS_ASYNC_COPIES && IS_SAME<Stored, Value>) {
        start_copy<WIDTH * sizeof(Value)>(target, source, valid);
    } else {
        Vector<Stored, WIDTH> stored = {};
        if (valid) stored = *(const Vector<Stored, WIDTH>*)source;
        Vector<Value, WIDTH> values;
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) load(values.at[n], stored.at[n]);
        *(Vector<Value, WIDTH>*)target = values;
    }
}

#if TENSOR_CORES

constexpr int ADJACENT_ROWS = 1, ADJACENT_COLUMNS = VECTOR > 1 ? 2 : 1;
DEVICE int held_row(int i, int lane) { return i * 8 + lane / 4; }
DEVICE int held_column(int j, int lane) { return j / 2 * 8 + lane % 4 * 2 + j % 2; }

DEVICE void warp_multiply_add(Complex<double>& a, Complex<double>& b, Complex<double>& c, Complex<double>& d,
                              Complex<double> upper, Complex<double> lower, Complex<double> right) {
    warp_multiply_add(a.real, b.real, c.real, d.real, upper.real, lower.real, right.real);
    warp_multiply_add(a.imag, b.imag, c.imag, d.imag, upper.real, lower.real, right.imag);
    warp_multiply_add(a.real, b.real, c.real, d.real, upper.imag, lower.imag, -right.imag);
    warp_multiply_add(a.imag, b.imag, c.imag, d.imag, upper.imag, lower.imag, right.real);
}

// Adds `TERMS_PER_STEP` terms to a warp's sums. The pointers lead to the warp's corner of a tile.
DEVICE void multiply_step(Sums& sums, const Value* left, const Value* right, int lane) {
    Value x[HELD_ROWS];
#pragma unroll
    for (int i = 0; i < HELD_ROWS; ++i) x[i] = left[LeftTile::at(held_row(i, lane), lane % 4)];
#pragma unroll
    for (int j = 0; j < HELD_COLUMNS; j += 2) {
        const Value y = right[RightTile::at(j * 4 + lane / 4, lane % 4)];
#pragma unroll
        for (int i = 0; i < HELD_ROWS; i += 2) {
            warp_multiply_add(sums[i][j], sums[i][j + 1], sums[i + 1][j], sums[i + 1][j + 1], x[i], x[i + 1], y);
        }
    }
}

#else

// A lane's rows or columns lie side by side if the tile is contiguous that way, to load as vectors.
template <class Source, int HELD>
constexpr int ADJACENT = !Source::ALONG_FIRST ? 1 : HELD % VECTOR == 0 ? VECTOR : HELD % 2 == 0 ? 2 : 1;
constexpr int ADJACENT_ROWS = ADJACENT<LeftTile, HELD_ROWS>;
constexpr int ADJACENT_COLUMNS = ADJACENT<RightTile, HELD_COLUMNS>;

template <class Source, int HELD, int LANES>
DEVICE int held_index(int n, int lane) {
    constexpr int RUN = ADJACENT<Source, HELD>;
    return n / RUN * RUN * LANES + lane * RUN + n % RUN;
}
DEVICE int held_row(int i, int lane) { return held_index<LeftTile, HELD_ROWS, 8>(i, lane % 8); }
DEVICE int held_column(int j, int lane) { return held_index<RightTile, HELD_COLUMNS, 4>(j, lane / 8); }

template <class Source, int HELD, int LANES>
DEVICE void read_step(Value (&values)[HELD][TERMS_PER_STEP], const Value* tile, int lane) {
    constexpr int ACROSS = ADJACENT<Source, HELD>, ALONG = Source::ALONG_FIRST ? 1 : VECTOR;
#pragma unroll
    for (int k = 0; k < TERMS_PER_STEP; k += ALONG) {
#pragma unroll
        for (int n = 0; n < HELD; n += ACROSS) {
            const Value* source = tile + Source::at(held_index<Source, HELD, LANES>(n, lane), k);
            const auto vector = *(const Vector<Value, ACROSS * ALONG>*)source;
#pragma unroll
            for (int v = 0; v < ACROSS * ALONG; ++v) values[n + v % ACROSS][k + v % ALONG] = vector.at[v];
        }
    }
}

// Adds `TERMS_PER_STEP` terms to a warp's sums. The pointers lead to the warp's corner of a tile.
DEVICE void multiply_step(Sums& sums, const Value* left, const Value* right, int lane) {
    Value x[HELD_ROWS][TERMS_PER_STEP], y[HELD_COLUMNS][TERMS_PER_STEP];
    read_step<LeftTile, HELD_ROWS, 8>(x, left, lane % 8);
    read_step<RightTile, HELD_COLUMNS, 4>(y, right, lane / 8);
#pragma unroll
    for (int k = 0; k < TERMS_PER_STEP; ++k) {
#pragma unroll
        for (int i = 0; i < HELD_ROWS; ++i) {
#pragma unroll
            for (int j = 0; j < HELD_COLUMNS; ++j) multiply_add(sums[i][j], x[i][k], y[j][k]);
        }
    }
}

#endif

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
