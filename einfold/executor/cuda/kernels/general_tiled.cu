// Any matrix product, on tiles that are gathered element by element through tables of offsets.
// planner/cuda/general.py describes the constants and the arguments.

#include "general.cuh"

enum : unsigned {
    LEFT_ALONG_TERMS = FIRST_OWN_FLAG,
    RIGHT_ALONG_TERMS = FIRST_OWN_FLAG << 1,
    RESULT_ALONG_COLUMNS = FIRST_OWN_FLAG << 2,
    BATCH_FIRST = FIRST_OWN_FLAG << 3,
    ROWS_FIRST = FIRST_OWN_FLAG << 4,
};
struct Arguments {
    Addresses addresses;
    Factors<Value> factors;
    Count batch, rows, columns, terms, splits, steps, split_stride, row_period, flags;
    LoopRange batch_loops, row_loops, column_loops, term_loops;
    Loop loops[MOST_LOOPS];
};

constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS;

// An input's tile has one layout in shared memory, whichever way its tensor lies. Tensor cores read
// single elements, so there each four terms are shifted, which spreads a row over more banks.
template <int LENGTH_>
struct Tile {
    static constexpr bool ALONG_FIRST = true;
    static constexpr int LENGTH = LENGTH_, PITCH = LENGTH + PADDING, SIZE = TILE_TERMS * PITCH;
    static DEVICE int at(int first, int term) {
        return term * PITCH + first + (UNIT == TENSOR_CORES ? unsigned(term) / 4 % PADDING : 0);
    }
};
using LeftTile = Tile<TILE_ROWS>;
using RightTile = Tile<TILE_COLUMNS>;

#include "tiles.cuh"

// Starts to copy one tile, with neighbouring threads along the terms or across them.
template <class Target, bool ALONG_TERMS, class Stored>
DEVICE void fetch_tile(Value* tile, const Stored* tensor, const Offset* first_offsets, const Offset* term_offsets, int terms) {
    constexpr int LANES = ALONG_TERMS ? TILE_TERMS : Target::LENGTH;
    constexpr int EACH = Target::LENGTH * TILE_TERMS / THREADS;
    const int lane = threadIdx.x % LANES, first_line = threadIdx.x / LANES;
    const Offset start = (ALONG_TERMS ? term_offsets : first_offsets)[lane];
    Offset offsets[EACH];
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
        offsets[n] = start + (ALONG_TERMS ? first_offsets : term_offsets)[first_line + n * (THREADS / LANES)];
    }
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
        const int line = first_line + n * (THREADS / LANES), term = ALONG_TERMS ? lane : line;
        fetch<1>(tile + Target::at(ALONG_TERMS ? line : lane, term), tensor + offsets[n], term < terms);
    }
}

// Writes the totals of one row or column, `own`, whose neighbours are with neighbouring threads.
template <int LANES, int LINES, int OWN_STRIDE, int LINE_STRIDE, class Stored>
DEVICE void write_totals(Stored* tensor, const Value* totals, int own, const Offset* own_offsets, const Offset* line_offsets,
                         int lines, const Arguments& step) {
    const Offset start = own_offsets[own];
    const auto write = [&](int done, bool is_scaled) {
        const int line = done + threadIdx.x / LANES;
        const Value* const sum = totals + own * OWN_STRIDE + line * LINE_STRIDE;
        if (line < lines) store<1>(tensor + (start + line_offsets[line]), sum, is_scaled, step.factors);
    };
    if (step.flags & IS_SCALED) {
#pragma unroll 2
        for (int done = 0; done < LINES; done += THREADS / LANES) write(done, true);
    } else {
#pragma unroll 8
        for (int done = 0; done < LINES; done += THREADS / LANES) write(done, false);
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
    Value* const tiles = (Value*)shared;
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
            Value* const stage = tiles + iteration % STAGES * STAGE_SIZE;
            const unsigned in_ring = iteration % (2 * STEPS_PER_HALF) * TILE_TERMS;
            as_stored(left, flags & LEFT_IS_OTHER, [&](const auto* tensor) {
                if (flags & LEFT_ALONG_TERMS) fetch_tile<LeftTile, true>(stage, tensor, left_rows, left_terms + in_ring, terms);
                else fetch_tile<LeftTile, false>(stage, tensor, left_rows, left_terms + in_ring, terms);
            });
            as_stored(right, flags & RIGHT_IS_OTHER, [&](const auto* tensor) {
                Value* const tile = stage + LeftTile::SIZE;
                if (flags & RIGHT_ALONG_TERMS) fetch_tile<RightTile, true>(tile, tensor, right_columns, right_terms + in_ring, terms);
                else fetch_tile<RightTile, false>(tile, tensor, right_columns, right_terms + in_ring, terms);
            });
            if ((iteration + 1) % STEPS_PER_HALF == 0) locate_terms(iteration + 1);
        }
        end_group_of_copies();
        if (iteration < AHEAD) continue;
        const Value* const stage = tiles + (iteration - AHEAD) % STAGES * STAGE_SIZE;
        const auto multiply = [&](int term) {
            product.add(stage + LeftTile::at(warp_row, term), stage + LeftTile::SIZE + RightTile::at(warp_column, term), lane);
        };
        if (const int terms = terms_in(iteration - AHEAD); UNROLLS && terms == TILE_TERMS) {
#pragma unroll
            for (int term = 0; term < TILE_TERMS; term += Product::TERMS) multiply(term);
        } else {
#pragma unroll 1
            for (int term = 0; term < terms; term += Product::TERMS) multiply(term);
        }
    }

    // The sums pass through shared memory, to be written in the order of the result's memory.
    constexpr int PITCH = TILE_ROWS + 1;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Product::HELD_ROWS; ++i) {
#pragma unroll
        for (int j = 0; j < Product::HELD_COLUMNS; ++j) {
            tiles[(warp_column + Product::column(j, lane)) * PITCH + warp_row + Product::row(i, lane)] = total(product.sums[i][j]);
        }
    }
    __syncthreads();
    const int rows = at_most(step.rows - first_row, TILE_ROWS), columns = at_most(step.columns - first_column, TILE_COLUMNS);
    as_stored<OtherResult>(result, flags & RESULT_IS_OTHER, [&](auto* tensor) {
        if (flags & RESULT_ALONG_COLUMNS) {
            if (const int column = threadIdx.x % TILE_COLUMNS; column < columns) {
                write_totals<TILE_COLUMNS, TILE_ROWS, PITCH, 1>(tensor, tiles, column, result_columns, result_rows, rows, step);
            }
        } else if (const int row = row_in_result_order(threadIdx.x % TILE_ROWS, step.row_period); row < rows) {
            write_totals<TILE_ROWS, TILE_COLUMNS, 1, PITCH>(tensor, tiles, row, result_rows, result_columns, columns, step);
        }
    });
}
