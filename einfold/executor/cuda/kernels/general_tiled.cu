// Any matrix product, on tiles that are gathered through tables of offsets.
// planner/cuda/general.py describes the constants and the arguments.

#include "general.cuh"

enum : unsigned {
    LEFT_ALONG_TERMS = FIRST_OWN_FLAG,
    RIGHT_ALONG_TERMS = FIRST_OWN_FLAG << 1,
    RESULT_ALONG_COLUMNS = FIRST_OWN_FLAG << 2,
    BATCH_FIRST = FIRST_OWN_FLAG << 3,
    ROWS_FIRST = FIRST_OWN_FLAG << 4,
    // Whether a tensor's strides let halves move in vectors. Anything wider moves element by element.
    LEFT_IN_VECTORS = FIRST_OWN_FLAG << 5,
    RIGHT_IN_VECTORS = FIRST_OWN_FLAG << 6,
    RESULT_IN_VECTORS = FIRST_OWN_FLAG << 7,
};
struct Arguments {
    Addresses addresses;
    Factors<Value> factors;
    Count batch, rows, columns, terms, splits, steps, split_stride, row_period, flags;
    LoopRange batch_loops, row_loops, column_loops, term_loops;
    Loop loops[MOST_LOOPS];
};

constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS;

constexpr bool IN_HALVES = UNIT == HALF_TENSOR_CORES;
constexpr int INPUT_VECTOR = IN_HALVES ? 8 : 1, RESULT_VECTOR = IN_HALVES ? 4 : 1;

// A tile of halves lies as its tensor does. Any other has one layout. Tensor cores read single
// elements of that, so there each four terms are shifted, which spreads a row over more banks.
template <int LENGTH_, bool ALONG_TERMS = false>
struct Tile {
    static constexpr bool ALONG_FIRST = !(IN_HALVES && ALONG_TERMS);
    static constexpr int LENGTH = LENGTH_, SIZE = (TILE_TERMS + IN_HALVES * PADDING) * (LENGTH + PADDING);
    static DEVICE int at(int first, int term) {
        if (!ALONG_FIRST) return first * (TILE_TERMS + PADDING) + term;
        return term * (LENGTH + PADDING) + first + (UNIT == TENSOR_CORES ? unsigned(term) / 4 % PADDING : 0);
    }
};
using LeftTile = Tile<TILE_ROWS>;
using RightTile = Tile<TILE_COLUMNS>;

#include "tiles.cuh"

// Starts to copy one tile, with neighbouring threads along the terms or across them.
template <int LENGTH, bool ALONG_TERMS, int WIDTH, class Stored>
DEVICE void fetch_lines(Held* tile, const Stored* tensor, const Offset* first_offsets, const Offset* term_offsets, int terms) {
    constexpr int LANES = (ALONG_TERMS ? TILE_TERMS : LENGTH) / WIDTH, VECTORS = LENGTH * TILE_TERMS / WIDTH;
    constexpr int EACH = (VECTORS + THREADS - 1) / THREADS;
    if (VECTORS < THREADS && threadIdx.x >= VECTORS) return;
    const int along = threadIdx.x % LANES * WIDTH, first_line = threadIdx.x / LANES;
    const Offset start = (ALONG_TERMS ? term_offsets : first_offsets)[along];
    Offset offsets[EACH];
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
        offsets[n] = start + (ALONG_TERMS ? first_offsets : term_offsets)[first_line + n * (THREADS / LANES)];
    }
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
        const int line = first_line + n * (THREADS / LANES), term = ALONG_TERMS ? along : line;
        fetch<WIDTH>(tile + Tile<LENGTH, ALONG_TERMS>::at(ALONG_TERMS ? line : along, term), tensor + offsets[n], term < terms);
    }
}

DEVICE bool in_vectors(const void* tensor, bool strides_allow) {
    return IN_HALVES && strides_allow && (unsigned long long)tensor % 16 == 0;
}

// `flags` are those of the left input, or the right one's shifted into their place.
template <int LENGTH>
DEVICE void fetch_tile(Held* tile, void* address, unsigned flags, const Offset* first_offsets, const Offset* term_offsets, int terms) {
    const auto from = [&](const auto* tensor) {
        if (in_vectors(tensor, flags & LEFT_IN_VECTORS)) {
            if (flags & LEFT_ALONG_TERMS) fetch_lines<LENGTH, true, INPUT_VECTOR>(tile, tensor, first_offsets, term_offsets, terms);
            else fetch_lines<LENGTH, false, INPUT_VECTOR>(tile, tensor, first_offsets, term_offsets, terms);
        } else if (flags & LEFT_ALONG_TERMS) fetch_lines<LENGTH, true, 1>(tile, tensor, first_offsets, term_offsets, terms);
        else fetch_lines<LENGTH, false, 1>(tile, tensor, first_offsets, term_offsets, terms);
    };
    if constexpr (IN_HALVES) from((const Held*)address);
    else as_stored(address, flags & LEFT_IS_OTHER, from);
}

// Adds one stage's `terms` to a warp's sums.
template <bool LEFT_TURNED, bool RIGHT_TURNED>
DEVICE void multiply_stage(Product& product, const Held* stage, int terms, int warp_row, int warp_column, int lane) {
    using Left = Tile<TILE_ROWS, LEFT_TURNED>;
    using Right = Tile<TILE_COLUMNS, RIGHT_TURNED>;
    const auto multiply = [&](int term) {
        product.add<Left, Right>(stage + Left::at(warp_row, term), stage + Left::SIZE + Right::at(warp_column, term), lane);
    };
    if (UNROLLS && terms == TILE_TERMS) {
#pragma unroll
        for (int term = 0; term < TILE_TERMS; term += Product::TERMS) multiply(term);
    } else {
#pragma unroll 1
        for (int term = 0; term < terms; term += Product::TERMS) multiply(term);
    }
}

// Writes the totals of `WIDTH` rows or columns from `own`, whose neighbours are with neighbouring threads.
template <int LENGTH, int LINES, int OWN_STRIDE, int LINE_STRIDE, int WIDTH, class Stored>
DEVICE void write_totals(Stored* tensor, const Value* totals, int own, const Offset* own_offsets, const Offset* line_offsets,
                         int lines, const Arguments& step) {
    constexpr int LANES = LENGTH / WIDTH;
    const Offset start = own_offsets[own];
    const auto write = [&](int done, bool is_scaled) {
        const int line = done + threadIdx.x / LANES;
        if (line >= lines) return;
        Value sums[WIDTH];
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) sums[n] = totals[(own + n) * OWN_STRIDE + line * LINE_STRIDE];
        store<WIDTH>(tensor + (start + line_offsets[line]), sums, is_scaled, step.factors);
    };
    if (step.flags & IS_SCALED) {
#pragma unroll 2
        for (int done = 0; done < LINES; done += THREADS / LANES) write(done, true);
    } else {
#pragma unroll 8
        for (int done = 0; done < LINES; done += THREADS / LANES) write(done, false);
    }
}

// The sums pass through shared memory, to be written in the order of the result's memory.
constexpr int RESULT_PITCH = TILE_ROWS + 1;

template <int WIDTH, class Stored>
DEVICE void write_tile(Stored* tensor, const Value* totals, const Offset* row_offsets, const Offset* column_offsets,
                       int rows, int columns, const Arguments& step) {
    if (step.flags & RESULT_ALONG_COLUMNS) {
        if (const int column = threadIdx.x * WIDTH % TILE_COLUMNS; column < columns) {
            write_totals<TILE_COLUMNS, TILE_ROWS, RESULT_PITCH, 1, WIDTH>(tensor, totals, column, column_offsets, row_offsets, rows, step);
        }
    } else if (const int row = row_in_result_order(threadIdx.x * WIDTH % TILE_ROWS, step.row_period); row < rows) {
        write_totals<TILE_ROWS, TILE_COLUMNS, 1, RESULT_PITCH, WIDTH>(tensor, totals, row, row_offsets, column_offsets, columns, step);
    }
}

DEVICE int at_most(Count count, int most) { return count < most ? count : most; }

KERNEL(THREADS, RESIDENT_BLOCKS) contract(const IN_PLACE Arguments step) {
    const unsigned flags = step.flags, steps = step.steps;
    const unsigned row_tiles = (step.rows + TILE_ROWS - 1) / TILE_ROWS;
    const unsigned column_tiles = (step.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    unsigned block = blockIdx.x, batch = 0, row_tile = 0, split = 0;
    if (flags & BATCH_FIRST) batch = take_digit(block, step.batch);
    if (flags & ROWS_FIRST) row_tile = take_digit(block, row_tiles);
    const Count first_column = take_digit(block, column_tiles) * Count(TILE_COLUMNS);
    if (!(flags & ROWS_FIRST)) row_tile = take_digit(block, row_tiles);
    const Count first_row = row_tile * Count(TILE_ROWS);
    if (step.splits > 1) split = take_digit(block, step.splits);
    if (!(flags & BATCH_FIRST)) batch = block;

    // The terms' offsets are worked out `THREADS` at a time, into the two halves of a ring.
    __shared__ Offset left_rows[TILE_ROWS], result_rows[TILE_ROWS];
    __shared__ Offset right_columns[TILE_COLUMNS], result_columns[TILE_COLUMNS];
    __shared__ Offset left_terms[2 * THREADS], right_terms[2 * THREADS];
    constexpr unsigned STEPS_PER_HALF = THREADS / TILE_TERMS;
    const Count first_term = split * Count(steps) * TILE_TERMS;
    const auto locate_terms = [&](unsigned first_step) {
        const Count term = first_step * Count(TILE_TERMS) + threadIdx.x;
        const auto at = offsets_at(first_term + term, step.loops, step.term_loops);
        left_terms[term % (2 * THREADS)] = at.left;
        right_terms[term % (2 * THREADS)] = at.right;
    };
    const auto start = offsets_at(batch, step.loops, step.batch_loops);
    if (threadIdx.x < TILE_ROWS) {
        const auto at = offsets_at(first_row + threadIdx.x, step.loops, step.row_loops);
        left_rows[threadIdx.x] = start.left + at.left;
        result_rows[threadIdx.x] = start.result + at.result + Offset(split * step.split_stride);
    }
    if (const unsigned column = THREADS - 1 - threadIdx.x; column < TILE_COLUMNS) {
        const auto at = offsets_at(first_column + column, step.loops, step.column_loops);
        right_columns[column] = start.right + at.right;
        result_columns[column] = at.result;
    }
    locate_terms(0);
    void* const left = resolve<void>(step.addresses.left);
    void* const right = resolve<void>(step.addresses.right);
    void* const result = resolve<void>(step.addresses.result);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_row = warp % ROW_WARPS * WARP_ROWS, warp_column = warp / ROW_WARPS * WARP_COLUMNS;
    DYNAMIC_SHARED(shared);
    Held* const tiles = (Held*)shared;
    constexpr int STAGE_SIZE = LeftTile::SIZE + RightTile::SIZE, AHEAD = STAGES - 1;
    static_assert(AHEAD < STEPS_PER_HALF);
    const auto terms_in = [&](unsigned n) {
        const Count first = first_term + n * Count(TILE_TERMS);
        return n < steps && first < step.terms ? at_most(step.terms - first, TILE_TERMS) : 0;
    };
    Product product;
    __syncthreads();
    await_predecessors();

    // An iteration starts the copies of one step, and multiplies those of `AHEAD` steps before.
#pragma unroll 1
    for (unsigned iteration = 0; iteration < steps + AHEAD; ++iteration) {
        if (iteration >= AHEAD) {
            await_groups_of_copies<AHEAD - 1>();
            __syncthreads();  // That step's tiles have arrived, and its predecessor's are free.
        }
        if (const int terms = terms_in(iteration)) {
            Held* const stage = tiles + iteration % STAGES * STAGE_SIZE;
            const unsigned in_ring = iteration % (2 * STEPS_PER_HALF) * TILE_TERMS;
            fetch_tile<TILE_ROWS>(stage, left, flags, left_rows, left_terms + in_ring, terms);
            fetch_tile<TILE_COLUMNS>(stage + LeftTile::SIZE, right, flags >> 1, right_columns, right_terms + in_ring, terms);
            if ((iteration + 1) % STEPS_PER_HALF == 0) locate_terms(iteration + 1);
        }
        end_group_of_copies();
        if (iteration < AHEAD) continue;
        const Held* const stage = tiles + (iteration - AHEAD) % STAGES * STAGE_SIZE;
        const int terms = terms_in(iteration - AHEAD);
        const bool left_turned = IN_HALVES && flags & LEFT_ALONG_TERMS, right_turned = IN_HALVES && flags & RIGHT_ALONG_TERMS;
        if (left_turned && right_turned) multiply_stage<IN_HALVES, IN_HALVES>(product, stage, terms, warp_row, warp_column, lane);
        else if (left_turned) multiply_stage<IN_HALVES, false>(product, stage, terms, warp_row, warp_column, lane);
        else if (right_turned) multiply_stage<false, IN_HALVES>(product, stage, terms, warp_row, warp_column, lane);
        else multiply_stage<false, false>(product, stage, terms, warp_row, warp_column, lane);
    }

    Value* const totals = (Value*)shared;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Product::HELD_ROWS; ++i) {
#pragma unroll
        for (int j = 0; j < Product::HELD_COLUMNS; ++j) {
            totals[(warp_column + Product::column(j, lane)) * RESULT_PITCH + warp_row + Product::row(i, lane)] = total(product.sums[i][j]);
        }
    }
    __syncthreads();
    const int rows = at_most(step.rows - first_row, TILE_ROWS), columns = at_most(step.columns - first_column, TILE_COLUMNS);
    as_stored<OtherResult>(result, flags & RESULT_IS_OTHER, [&](auto* tensor) {
        if (in_vectors(tensor, flags & RESULT_IN_VECTORS)) write_tile<RESULT_VECTOR>(tensor, totals, result_rows, result_columns, rows, columns, step);
        else write_tile<1>(tensor, totals, result_rows, result_columns, rows, columns, step);
    });
}
