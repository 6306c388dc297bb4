// A warp's part of the product of two tiles in shared memory. A tile's `at` gives the place of a row
// or a column at a term, and `ALONG_FIRST` says whether rows or columns are neighbours there.

// Each `add` takes `TERMS` terms, from pointers to the warp's corner of the two tiles. A kernel
// that learns only as it runs how its tiles lie names their types again there.
template <Unit UNIT, class LeftTile, class RightTile, int ROWS, int COLUMNS>
struct WarpProduct;

// A warp's lanes form a grid of 8 rows by 4 columns, and each holds a part of the sums.
template <int ROWS, int COLUMNS>
struct WarpSums {
    static constexpr int HELD_ROWS = ROWS / 8, HELD_COLUMNS = COLUMNS / 4;
    Sum sums[HELD_ROWS][HELD_COLUMNS];

    DEVICE WarpSums() {
#pragma unroll
        for (int n = 0; n < HELD_ROWS * HELD_COLUMNS; ++n) sums[n / HELD_COLUMNS][n % HELD_COLUMNS] = Sum{zero()};
    }
};

constexpr int VECTOR = 16 / sizeof(Value);

// A lane's rows or columns lie side by side if the tile is contiguous that way, to load as vectors.
template <class Tile, int HELD>
constexpr int ADJACENT = !Tile::ALONG_FIRST ? 1 : HELD % VECTOR == 0 ? VECTOR : HELD % 2 == 0 ? 2 : 1;

template <class LeftTile, class RightTile, int ROWS, int COLUMNS>
struct WarpProduct<PLAIN_CORES, LeftTile, RightTile, ROWS, COLUMNS> : WarpSums<ROWS, COLUMNS> {
    static constexpr int TERMS = 4;
    static constexpr int ADJACENT_ROWS = ADJACENT<LeftTile, ROWS / 8>, ADJACENT_COLUMNS = ADJACENT<RightTile, COLUMNS / 4>;

    template <int RUN, int LANES>
    static DEVICE int held(int n, int lane) { return n / RUN * RUN * LANES + lane * RUN + n % RUN; }
    static DEVICE int row(int i, int lane) { return held<ADJACENT_ROWS, 8>(i, lane % 8); }
    static DEVICE int column(int j, int lane) { return held<ADJACENT_COLUMNS, 4>(j, lane / 8); }

    template <class Tile, int HELD, int LANES>
    static DEVICE void read(Value (&values)[HELD][TERMS], const Value* tile, int lane) {
        constexpr int ACROSS = ADJACENT<Tile, HELD>, ALONG = Tile::ALONG_FIRST ? 1 : VECTOR;
#pragma unroll
        for (int k = 0; k < TERMS; k += ALONG) {
#pragma unroll
            for (int n = 0; n < HELD; n += ACROSS) {
                const Value* source = tile + Tile::at(held<ACROSS, LANES>(n, lane), k);
                const auto vector = *(const Vector<Value, ACROSS * ALONG>*)source;
#pragma unroll
                for (int v = 0; v < ACROSS * ALONG; ++v) values[n + v % ACROSS][k + v % ALONG] = vector.at[v];
            }
        }
    }

    template <class Left = LeftTile, class Right = RightTile>
    DEVICE void add(const Value* left, const Value* right, int lane) {
        Value x[ROWS / 8][TERMS], y[COLUMNS / 4][TERMS];
        read<Left, ROWS / 8, 8>(x, left, lane % 8);
        read<Right, COLUMNS / 4, 4>(y, right, lane / 8);
#pragma unroll
        for (int k = 0; k < TERMS; ++k) {
#pragma unroll
            for (int i = 0; i < ROWS / 8; ++i) {
#pragma unroll
                for (int j = 0; j < COLUMNS / 4; ++j) multiply_add(this->sums[i][j], x[i][k], y[j][k]);
            }
        }
    }
};

// The hardware fixes which sums a lane holds.
template <int ROWS, int COLUMNS>
struct TensorCoreSums : WarpSums<ROWS, COLUMNS> {
    static constexpr int ADJACENT_ROWS = 1, ADJACENT_COLUMNS = VECTOR > 1 ? 2 : 1;
    static DEVICE int row(int i, int lane) { return i * 8 + lane / 4; }
    static DEVICE int column(int j, int lane) { return j / 2 * 8 + lane % 4 * 2 + j % 2; }
};

DEVICE void warp_multiply_add(Complex<double>& a, Complex<double>& b, Complex<double>& c, Complex<double>& d,
                              Complex<double> upper, Complex<double> lower, Complex<double> right) {
    warp_multiply_add(a.real, b.real, c.real, d.real, upper.real, lower.real, right.real);
    warp_multiply_add(a.imag, b.imag, c.imag, d.imag, upper.real, lower.real, right.imag);
    warp_multiply_add(a.real, b.real, c.real, d.real, upper.imag, lower.imag, -right.imag);
    warp_multiply_add(a.imag, b.imag, c.imag, d.imag, upper.imag, lower.imag, right.real);
}

template <class LeftTile, class RightTile, int ROWS, int COLUMNS>
struct WarpProduct<TENSOR_CORES, LeftTile, RightTile, ROWS, COLUMNS> : TensorCoreSums<ROWS, COLUMNS> {
    static constexpr int TERMS = 4;

    template <class Left = LeftTile, class Right = RightTile>
    DEVICE void add(const Value* left, const Value* right, int lane) {
        auto& sums = this->sums;
        Value x[ROWS / 8];
#pragma unroll
        for (int i = 0; i < ROWS / 8; ++i) x[i] = left[Left::at(this->row(i, lane), lane % 4)];
#pragma unroll
        for (int j = 0; j < COLUMNS / 4; j += 2) {
            const Value y = right[Right::at(j * 4 + lane / 4, lane % 4)];
#pragma unroll
            for (int i = 0; i < ROWS / 8; i += 2) {
                warp_multiply_add(sums[i][j], sums[i][j + 1], sums[i + 1][j], sums[i + 1][j + 1], x[i], x[i + 1], y);
            }
        }
    }
};

// The tiles stay in half precision, and reach the registers as 8 x 8 matrices.
template <class LeftTile, class RightTile, int ROWS, int COLUMNS>
struct WarpProduct<HALF_TENSOR_CORES, LeftTile, RightTile, ROWS, COLUMNS> : TensorCoreSums<ROWS, COLUMNS> {
    static constexpr int TERMS = 16;

    // Each eight lanes name the lines of the matrix that starts at `first` and `term`.
    template <class Tile, int COUNT, class Half>
    static DEVICE void read(unsigned (&pairs)[COUNT], const Half* tile, int first, int term, int lane) {
        const int at = Tile::ALONG_FIRST ? Tile::at(first, term + lane % 8) : Tile::at(first + lane % 8, term);
        warp_load_matrices<Tile::ALONG_FIRST>(pairs, tile + at);
    }

    template <class Left = LeftTile, class Right = RightTile, class Half>
    DEVICE void add(const Half* left, const Half* right, int lane) {
        auto& sums = this->sums;
        unsigned x[ROWS / 16][4], y[2];
#pragma unroll
        for (int i = 0; i < ROWS / 16; ++i) read<Left>(x[i], left, i * 16 + lane / 8 % 2 * 8, lane / 16 * 8, lane);
#pragma unroll
        for (int j = 0; j < COLUMNS / 4; j += 2) {
            read<Right>(y, right, j * 4, lane / 8 % 2 * 8, lane);
#pragma unroll
            for (int i = 0; i < ROWS / 8; i += 2) {
                warp_multiply_add_halves<IS_SAME<Half, BFloat16>>(sums[i][j], sums[i][j + 1], sums[i + 1][j],
                                                                  sums[i + 1][j + 1], x[i / 2], y);
            }
        }
    }
};

// Starts to copy a vector into a tile. Unless `valid`, it reads nothing and writes the semiring's
// zeros, whose product adds nothing.
template <int WIDTH, class Held, class Stored>
DEVICE void fetch(Held* target, const Stored* source, bool valid) {
    if constexpr (!ZERO_IS_BLANK && IS_SAME<Held, Value>) {
        if (!valid) {
#pragma unroll
            for (int n = 0; n < WIDTH; ++n) target[n] = zero();
            return;
        }
    }
    if constexpr (HAS_ASYNC_COPIES && IS_SAME<Stored, Held> && WIDTH * sizeof(Held) >= 4) {
        start_copy<WIDTH * sizeof(Held)>(target, source, valid);
    } else {
        Vector<Stored, WIDTH> stored = {};
        if (valid) stored = *(const Vector<Stored, WIDTH>*)source;
        Vector<Held, WIDTH> values;
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) {
            if constexpr (IS_SAME<Stored, Held>) values.at[n] = stored.at[n];
            else load(values.at[n], stored.at[n]);
        }
        *(Vector<Held, WIDTH>*)target = values;
    }
}
