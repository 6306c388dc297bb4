// A copy whose two tensors have different fastest labels. A block takes a square tile through
// shared memory, so that it both reads and writes neighbours. planner/cuda/arguments.py has the rest.

#include "general.cuh"

struct Arguments {
    Addresses addresses;
    Factors<Value> factors;
    // Neighbouring rows lie side by side in the input, and neighbouring columns in the result.
    Count rows, columns, flags;
    LoopRange batch_loops, row_loops, column_loops;
    Loop loops[MOST_LOOPS];
};

constexpr int LINES_AT_ONCE = THREADS / SIDE, EACH = SIDE / LINES_AT_ONCE;

KERNEL(THREADS, RESIDENT_BLOCKS) contract(const IN_PLACE Arguments step) {
    const unsigned row_tiles = (step.rows + SIDE - 1) / SIDE, column_tiles = (step.columns + SIDE - 1) / SIDE;
    const Count first_row = blockIdx.x % row_tiles * Count(SIDE);
    const Count first_column = blockIdx.x / row_tiles % column_tiles * Count(SIDE);
    const unsigned batch = blockIdx.x / row_tiles / column_tiles;

    __shared__ Offset left_rows[SIDE], result_rows[SIDE], left_columns[SIDE], result_columns[SIDE];
    __shared__ Value tile[SIDE][SIDE + 1];  // The odd pitch spreads a row over the banks.
    const unsigned own = threadIdx.x % SIDE, first_line = threadIdx.x / SIDE;
    if (first_line == 0) {
        const auto start = offsets_at(batch, step.loops, step.batch_loops);
        const auto at = offsets_at(first_row + own, step.loops, step.row_loops);
        left_rows[own] = start.left + at.left;
        result_rows[own] = start.result + at.result;
    } else if (first_line == 1) {
        const auto at = offsets_at(first_column + own, step.loops, step.column_loops);
        left_columns[own] = at.left;
        result_columns[own] = at.result;
    }
    void* const left = resolve<void>(step.addresses.left);
    void* const result = resolve<void>(step.addresses.result);
    __syncthreads();
    await_predecessors();

    // Indices past the end wrap around, so only the stores need a check.
    Value values[EACH];
    as_stored(left, step.flags & LEFT_IS_OTHER, [&](const auto* tensor) {
        const Offset start = left_rows[own];
#pragma unroll
        for (int n = 0; n < EACH; ++n) load(values[n], tensor[start + left_columns[first_line + n * LINES_AT_ONCE]]);
    });
#pragma unroll
    for (int n = 0; n < EACH; ++n) tile[first_line + n * LINES_AT_ONCE][own] = values[n];
    __syncthreads();

    if (first_column + own >= step.columns) return;
    as_stored<OtherResult>(result, step.flags & RESULT_IS_OTHER, [&](auto* tensor) {
        const Offset start = result_columns[own];
        const auto write = [&](int n, bool is_scaled) {
            const unsigned row = first_line + n * LINES_AT_ONCE;
            if (first_row + row >= step.rows) return;
            Sum sum{zero()};  // A sum of one term, which has the bits that the direct kernels give.
            add(sum, tile[own][row]);
            const Value value = total(sum);
            store<1>(tensor + (start + result_rows[row]), &value, is_scaled, step.factors);
        };
        if (step.flags & IS_SCALED) {
#pragma unroll 2
            for (int n = 0; n < EACH; ++n) write(n, true);
        } else {
#pragma unroll
            for (int n = 0; n < EACH; ++n) write(n, false);
        }
    });
}
