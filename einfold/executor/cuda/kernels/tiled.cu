// A matrix product on tiles that are gathered from strided tensors into shared memory.
// planner/cuda/tiled.py describes the constants and the functions from indices to offsets.

constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS * TERM_WARPS;
constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS, WARP_COLUMNS = TILE_COLUMNS / COLUMN_WARPS;
// A warp's lanes form a grid of 8 rows by 4 columns, and each holds this many sums.
constexpr int HELD_ROWS = WARP_ROWS / 8, HELD_COLUMNS = WARP_COLUMNS / 4;
constexpr int TERMS_PER_STEP = 4;
constexpr int VECTOR = 16 / sizeof(Value);
using Sums = Sum[HELD_ROWS][HELD_COLUMNS];

// A tile in shared memory, which is contiguous along the same axis as its tensor.
template <int FIRST, int SECOND, bool ALONG_FIRST_, int WIDTH_, int LANES, int PITCH>
struct Tile {
    static constexpr bool ALONG_FIRST = ALONG_FIRST_;
    static constexpr int WIDTH = WIDTH_;
    static constexpr int LENGTH = ALONG_FIRST ? FIRST : SECOND, LINES = ALONG_FIRST ? SECOND : FIRST;
    static constexpr int SIZE = LINES * PITCH;

    static DEVICE int at(int first, int second) {
        return ALONG_FIRST ? second * PITCH + first : first * PITCH + second;
    }

    // Shares the tile's vectors out among the block's threads.
    template <class Visit>
    static DEVICE void for_each_vector(Visit visit) {
        constexpr int LINES_AT_ONCE = THREADS / LANES, SWEEP = LANES * WIDTH;
        if (THREADS % LANES && threadIdx.x >= LINES_AT_ONCE * LANES) return;
#pragma unroll
        for (int lines_done = 0; lines_done < LINES; lines_done += LINES_AT_ONCE) {
#pragma unroll
            for (int done = 0; done < LENGTH; done += SWEEP) {
                const int line = lines_done + threadIdx.x / LANES;
                const int along = done + threadIdx.x % LANES * WIDTH;
                if ((lines_done + LINES_AT_ONCE <= LINES || line < LINES) &&
                    (done + SWEEP <= LENGTH || along < LENGTH)) {
                    visit(ALONG_FIRST ? along : line, ALONG_FIRST ? line : along);
                }
            }
        }
    }
};

using LeftTile = Tile<TILE_ROWS, TILE_TERMS, LEFT_ALONG_FIRST, LEFT_WIDTH, LEFT_LANES, LEFT_PITCH>;
using RightTile = Tile<TILE_COLUMNS, TILE_TERMS, RIGHT_ALONG_FIRST, RIGHT_WIDTH, RIGHT_LANES, RIGHT_PITCH>;
using ResultTile = Tile<TILE_ROWS, TILE_COLUMNS, RESULT_ALONG_FIRST, RESULT_WIDTH, RESULT_LANES, RESULT_PITCH>;

// Unless `valid`, it reads nothing and writes the semiring's zeros, whose product adds nothing.
template <int WIDTH, class Stored>
DEVICE void fetch(Value* target, const Stored* source, bool valid) {
    if (!ZERO_IS_BLANK && !valid) {
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) target[n] = zero();
    } else if constexpr (HAS_ASYNC_COPIES && sizeof(Stored) == sizeof(Value)) {
        start_copy<WIDTH * sizeof(Value)>(target, source, valid);
    } else {
        Vector<Stored, WIDTH> stored = {};
        if (valid) stored = *(const Vector<Stored, WIDTH>*)source;
        Vector<Value, WIDTH> values;
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) convert(values.at[n], stored.at[n]);
        *(Vector<Value, WIDTH>*)target = values;
    }
}

#if TENSOR_CORES

constexpr int ADJACENT_ROWS = 1, ADJACENT_COLUMNS = VECTOR;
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

// Rows and columns past the end read the last vector again, and are never written.
template <class Source>
DEVICE Count within(Count index, Count size) {
    const Count last = size - (Source::ALONG_FIRST ? Source::WIDTH : 1);
    return index < last ? index : last;
}

KERNEL(THREADS, RESIDENT_BLOCKS) contract(Addresses addresses) {
    constexpr unsigned ROW_TILES = (ROWS + TILE_ROWS - 1) / TILE_ROWS;
    constexpr unsigned COLUMN_TILES = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
    unsigned block = blockIdx.x, batch = 0, row_tile = 0;
    if (BATCH_FIRST) batch = take_digit(block, BATCH);
    if (ROWS_FIRST) row_tile = take_digit(block, ROW_TILES);
    const Count first_column = take_digit(block, COLUMN_TILES) * Count(TILE_COLUMNS);
    if (!ROWS_FIRST) row_tile = take_digit(block, ROW_TILES);
    const Count first_row = row_tile * Count(TILE_ROWS);
    const unsigned split = take_digit(block, SPLITS);
    if (!BATCH_FIRST) batch = block;

    const auto start = batch_at(batch);
    const Left* left = resolve<const Left>(addresses.left) + start.left;
    const Right* right = resolve<const Right>(addresses.right) + start.right;
    Result* result = resolve<Result>(addresses.result) + start.result + split * Offset(SPLIT_STRIDE);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_row = warp % ROW_WARPS * WARP_ROWS;
    const int warp_column = warp / ROW_WARPS % COLUMN_WARPS * WARP_COLUMNS;
    const int term_warp = TERM_WARPS > 1 ? warp / (ROW_WARPS * COLUMN_WARPS) : 0;
    DYNAMIC_SHARED(shared);
    Value* const tiles = (Value*)shared;
    constexpr int STAGE_SIZE = LeftTile::SIZE + RightTile::SIZE;
    constexpr bool TERMS_FIT = TERMS == Count(TILE_TERMS) * STEPS * SPLITS;
    await_predecessors();

    const auto start_step = [&](unsigned step) {
        const Count first_term = (split * Count(STEPS) + step) * TILE_TERMS;
        Value* const stage = tiles + step % STAGES * STAGE_SIZE;
        LeftTile::for_each_vector([&](int row, int term) {
            const Offset across = rows_at(within<LeftTile>(first_row + row, ROWS)).left;
            fetch<LEFT_WIDTH>(stage + LeftTile::at(row, term),
                              left + (across + terms_at(first_term + term).left),
                              TERMS_FIT || first_term + term < TERMS);
        });
        RightTile::for_each_vector([&](int column, int term) {
            const Offset across = columns_at(within<RightTile>(first_column + column, COLUMNS)).right;
            fetch<RIGHT_WIDTH>(stage + LeftTile::SIZE + RightTile::at(column, term),
                               right + (across + terms_at(first_term + term).right),
                               TERMS_FIT || first_term + term < TERMS);
        });
    };

#pragma unroll 1
    for (unsigned step = 0; step < AHEAD; ++step) {
        start_step(step);
        end_group_of_copies();
    }
    Sums sums;
#pragma unroll
    for (int n = 0; n < HELD_ROWS * HELD_COLUMNS; ++n) sums[n / HELD_COLUMNS][n % HELD_COLUMNS] = Sum{zero()};
#pragma unroll 1
    for (unsigned step = 0; step < STEPS; ++step) {
        await_groups_of_copies<AHEAD - 1>();
        __syncthreads();  // This step's tiles have arrived, and the last step's are free.
        if (AHEAD < STEPS && step + AHEAD < STEPS) start_step(step + AHEAD);
        end_group_of_copies();
        const Value* const stage = tiles + step % STAGES * STAGE_SIZE;
#pragma unroll UNROLL
        for (int done = 0; done < TILE_TERMS; done += TERMS_PER_STEP * TERM_WARPS) {
            const int term = done + term_warp * TERMS_PER_STEP;
            multiply_step(sums, stage + LeftTile::at(warp_row, term),
                          stage + LeftTile::SIZE + RightTile::at(warp_column, term), lane);
        }
    }

    // The sums pass through shared memory, to be written in the order of the result's memory.
    __syncthreads();
    constexpr int DOWN = ResultTile::ALONG_FIRST ? ADJACENT_ROWS : 1;
    constexpr int ACROSS = ResultTile::ALONG_FIRST ? 1 : ADJACENT_COLUMNS;
#pragma unroll
    for (int i = 0; i < HELD_ROWS; i += DOWN) {
#pragma unroll
        for (int j = 0; j < HELD_COLUMNS; j += ACROSS) {
            Vector<Value, DOWN * ACROSS> vector;
#pragma unroll
            for (int n = 0; n < DOWN * ACROSS; ++n) vector.at[n] = total(sums[i + n % DOWN][j + n % ACROSS]);
            const int at = ResultTile::at(warp_row + held_row(i, lane), warp_column + held_column(j, lane));
            *(decltype(vector)*)(tiles + term_warp * ResultTile::SIZE + at) = vector;
        }
    }
    __syncthreads();
    ResultTile::for_each_vector([&](int row, int column) {
        if (ROWS % TILE_ROWS && first_row + row >= ROWS) return;
        if (COLUMNS % TILE_COLUMNS && first_column + column >= COLUMNS) return;
        using Values = Vector<Value, RESULT_WIDTH>;
        const Value* const source = tiles + ResultTile::at(row, column);
        Values totals = *(const Values*)source;
#pragma unroll
        for (int other = 1; other < TERM_WARPS; ++other) {
            const Values part = *(const Values*)(source + other * ResultTile::SIZE);
#pragma unroll
            for (int n = 0; n < RESULT_WIDTH; ++n) {
                Sum sum{totals.at[n]};
                add(sum, part.at[n]);
                totals.at[n] = total(sum);
            }
        }
        Vector<Result, RESULT_WIDTH> stored;
#pragma unroll
        for (int n = 0; n < RESULT_WIDTH; ++n) convert(stored.at[n], totals.at[n]);
        const Offset offset = rows_at(first_row + row).result + columns_at(first_column + column).result;
        *(Vector<Result, RESULT_WIDTH>*)(result + offset) = stored;
    });
}
