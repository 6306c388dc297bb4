// A matrix product on tiles that are gathered from strided tensors into shared memory.
// planner/cuda/tiled.py describes the constants and the functions from indices to offsets.

constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS * TERM_WARPS;
struct Arguments { Addresses addresses; Factors<Value> factors; };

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

#include "tiles.cuh"

// Rows and columns past the end read the last vector again, and are never written.
template <class Source>
DEVICE Count within(Count index, Count size) {
    const Count last = size - (Source::ALONG_FIRST ? Source::WIDTH : 1);
    return index < last ? index : last;
}

KERNEL(THREADS, RESIDENT_BLOCKS) contract(Arguments arguments) {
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
    const Left* left = resolve<const Left>(arguments.addresses.left) + start.left;
    const Right* right = resolve<const Right>(arguments.addresses.right) + start.right;
    Result* result = resolve<Result>(arguments.addresses.result) + start.result + split * Offset(SPLIT_STRIDE);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_row = warp % ROW_WARPS * WARP_ROWS;
    const int warp_column = warp / ROW_WARPS % COLUMN_WARPS * WARP_COLUMNS;
    const int term_warp = TERM_WARPS > 1 ? warp / (ROW_WARPS * COLUMN_WARPS) : 0;
    DYNAMIC_SHARED(shared);
    Held* const tiles = (Held*)shared;
    constexpr int STAGE_SIZE = LeftTile::SIZE + RightTile::SIZE;
    constexpr bool TERMS_FIT = TERMS == Count(TILE_TERMS) * STEPS * SPLITS;
    await_predecessors();

    const auto start_step = [&](unsigned step) {
        const Count first_term = (split * Count(STEPS) + step) * TILE_TERMS;
        Held* const stage = tiles + step % STAGES * STAGE_SIZE;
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
    Product product;
#pragma unroll 1
    for (unsigned step = 0; step < STEPS; ++step) {
        await_groups_of_copies<AHEAD - 1>();
        __syncthreads();  // This step's tiles have arrived, and the last step's are free.
        if (AHEAD < STEPS && step + AHEAD < STEPS) start_step(step + AHEAD);
        end_group_of_copies();
        const Held* const stage = tiles + step % STAGES * STAGE_SIZE;
#pragma unroll UNROLL
        for (int done = 0; done < TILE_TERMS; done += Product::TERMS * TERM_WARPS) {
            const int term = done + term_warp * Product::TERMS;
            product.add(stage + LeftTile::at(warp_row, term), stage + LeftTile::SIZE + RightTile::at(warp_column, term), lane);
        }
    }

    // The sums pass through shared memory, to be written in the order of the result's memory.
    __syncthreads();
    Value* const results = (Value*)shared;
    constexpr int DOWN = ResultTile::ALONG_FIRST ? Product::ADJACENT_ROWS : 1;
    constexpr int ACROSS = ResultTile::ALONG_FIRST ? 1 : Product::ADJACENT_COLUMNS;
#pragma unroll
    for (int i = 0; i < Product::HELD_ROWS; i += DOWN) {
#pragma unroll
        for (int j = 0; j < Product::HELD_COLUMNS; j += ACROSS) {
            Vector<Value, DOWN * ACROSS> vector;
#pragma unroll
            for (int n = 0; n < DOWN * ACROSS; ++n) vector.at[n] = total(product.sums[i + n % DOWN][j + n % ACROSS]);
            const int at = ResultTile::at(warp_row + Product::row(i, lane), warp_column + Product::column(j, lane));
            *(decltype(vector)*)(results + term_warp * ResultTile::SIZE + at) = vector;
        }
    }
    __syncthreads();
    ResultTile::for_each_vector([&](int place, int column) {
        const int row = row_in_result_order(place, ROW_PERIOD);
        if (ROWS % TILE_ROWS && first_row + row >= ROWS) return;
        if (COLUMNS % TILE_COLUMNS && first_column + column >= COLUMNS) return;
        using Values = Vector<Value, RESULT_WIDTH>;
        const Value* const source = results + ResultTile::at(row, column);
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
        const Offset offset = rows_at(first_row + row).result + columns_at(first_column + column).result;
        store<RESULT_WIDTH>(result + offset, totals.at, IS_SCALED, arguments.factors);
    });
}
