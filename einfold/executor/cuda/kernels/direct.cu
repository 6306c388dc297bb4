// Each thread reads its terms straight from memory into a small tile of sums in registers.
// planner/cuda/direct.py describes the constants and the functions from indices to offsets.

// A thread holds its part of each tensor in the order of that tensor's memory, to move it in
// vectors. `left_held_at` leads from a register to memory, and `products_at` to three registers.
using Tile = Sum[RESULT_HELD];
constexpr Count STRIDE = Count(SUM_THREADS) * SPLITS;  // From a thread's term to its next.

struct Arguments { Addresses addresses; Factors<Value> factors; };

#define FOR_TILE(n) _Pragma("unroll") for (int n = 0; n < RESULT_HELD; ++n)

template <int WIDTH, class Stored>
DEVICE void load_vector(Value* values, const Stored* source) {
    const auto vector = *(const Vector<Stored, WIDTH>*)source;
#pragma unroll
    for (int n = 0; n < WIDTH; ++n) load(values[n], vector.at[n]);
}

DEVICE void accumulate(Tile& sums, const Left* left, const Right* right, Count term) {
    const auto start = terms_at(term);
    Value x[LEFT_HELD], y[RIGHT_HELD];
#pragma unroll
    for (int n = 0; n < LEFT_HELD; n += LEFT_WIDTH) {
        load_vector<LEFT_WIDTH>(x + n, left + start.left + left_held_at(n).left);
    }
#pragma unroll
    for (int n = 0; HAS_RIGHT && n < RIGHT_HELD; n += RIGHT_WIDTH) {
        load_vector<RIGHT_WIDTH>(y + n, right + start.right + right_held_at(n).right);
    }
#pragma unroll
    for (int n = 0; n < PRODUCTS; ++n) {
        const auto at = products_at(n);
        if constexpr (HAS_RIGHT) multiply_add(sums[at.result], x[at.left], y[at.right]);
        else add(sums[at.result], x[at.left]);
    }
}

// Leaves the total of all the threads that share a tile in the first of them.
DEVICE void add_across_threads(Tile& sums) {
    constexpr int SPAN = OUTPUT_LANES * SUM_THREADS;
#pragma unroll
    for (int mask = OUTPUT_LANES; mask < SPAN && mask < 32; mask *= 2) {
        FOR_TILE(n) add(sums[n], exchange(sums[n], mask));
    }
    if constexpr (SPAN > 32) {
        __shared__ Sum partial[RESULT_HELD][THREADS / 32][OUTPUT_LANES];
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        if (lane < OUTPUT_LANES) {
            FOR_TILE(n) partial[n][warp][lane] = sums[n];
        }
        __syncthreads();
        if (threadIdx.x % SPAN < OUTPUT_LANES) {
            for (int other = 1; other < SPAN / 32; ++other) {
                FOR_TILE(n) add(sums[n], partial[n][warp + other][lane]);
            }
        }
    }
}

KERNEL(THREADS, 1) contract(Arguments arguments) {
    constexpr int OUTPUTS_PER_BLOCK = THREADS / SUM_THREADS;
    constexpr unsigned OUTPUT_BLOCKS = (OUTPUTS + OUTPUTS_PER_BLOCK - 1) / OUTPUTS_PER_BLOCK;
    const unsigned split = SPLITS > 1 ? blockIdx.x / OUTPUT_BLOCKS : 0;
    const unsigned sharer = threadIdx.x / OUTPUT_LANES % SUM_THREADS;
    const Count output = Count(blockIdx.x - split * OUTPUT_BLOCKS) * OUTPUTS_PER_BLOCK +
                         threadIdx.x / (OUTPUT_LANES * SUM_THREADS) * OUTPUT_LANES +
                         threadIdx.x % OUTPUT_LANES;
    // Threads past the end repeat the last output, as they are needed to add across the warp.
    const auto start = outputs_at(output < OUTPUTS ? output : OUTPUTS - 1);
    const Left* left = resolve<const Left>(arguments.addresses.left) + start.left;
    const Right* right = resolve<const Right>(arguments.addresses.right) + start.right;
    Result* result = resolve<Result>(arguments.addresses.result) + start.result + split * Offset(SPLIT_STRIDE);
    await_predecessors();

    constexpr Count STEPS = TERMS / STRIDE;
    constexpr Count CHUNKED_STEPS = CHUNK ? STEPS - STEPS % (CHUNK ? CHUNK : 1) : 0;
    const Count first = split * Count(SUM_THREADS) + sharer;
    Tile sums;
    FOR_TILE(n) sums[n] = Sum{zero()};
    if (first + STEPS * STRIDE < TERMS) accumulate(sums, left, right, first + STEPS * STRIDE);
#pragma unroll UNROLL
    for (Count step = CHUNKED_STEPS; step != STEPS; ++step) {
        accumulate(sums, left, right, first + step * STRIDE);
    }
    // Adding a small term to a large total loses digits, so a long sum is a sum of short ones.
#pragma unroll 1
    for (Count done = 0; done != CHUNKED_STEPS; done += CHUNK) {
        Tile chunk;
        FOR_TILE(n) chunk[n] = Sum{zero()};
#pragma unroll UNROLL
        for (int step = 0; step != CHUNK; ++step) {
            accumulate(chunk, left, right, first + (done + step) * STRIDE);
        }
        FOR_TILE(n) add(sums[n], chunk[n]);
    }

    add_across_threads(sums);
    if (sharer != 0 || output >= OUTPUTS) return;
#pragma unroll
    for (int first = 0; first < RESULT_HELD; first += RESULT_WIDTH) {
        Value totals[RESULT_WIDTH];
#pragma unroll
        for (int n = 0; n < RESULT_WIDTH; ++n) totals[n] = total(sums[first + n]);
        store<RESULT_WIDTH>(result + result_held_at(first).result, totals, IS_SCALED, arguments.factors);
    }
}
