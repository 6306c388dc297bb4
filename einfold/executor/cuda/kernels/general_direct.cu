// Any step, read straight from memory. A thread has `HELD` outputs, and loads `UNROLL` terms of
// each at once. Threads share a sum only where `HELD` is 1. planner/cuda/general.py has the rest.

#include "general.cuh"

enum : unsigned { HAS_RIGHT = FIRST_OWN_FLAG };
struct Arguments {
    Addresses addresses;
    Factors<Value> factors;
    Count outputs, terms, output_blocks, splits, split_stride, lane_bits, sharer_bits, flags;
    LoopRange output_loops, term_loops;
    Loop loops[MOST_LOOPS];
};

#define FOR_EACH(n, count) _Pragma("unroll") for (int n = 0; n < count; ++n)

// Leaves the total of all the threads that share an output in the first of them.
DEVICE void add_across_threads(Sum& sum, unsigned lanes, unsigned span) {
    for (unsigned mask = lanes; mask < span && mask < 32; mask *= 2) add(sum, exchange(sum, mask));
    if (span <= 32) return;
    __shared__ Sum partial[THREADS];
    partial[threadIdx.x] = sum;
    __syncthreads();
    if ((threadIdx.x & (span - 1)) >= lanes) return;
    for (unsigned other = 32; other < span; other += 32) add(sum, partial[threadIdx.x + other]);
}

KERNEL(THREADS, RESIDENT_BLOCKS) contract(const IN_PLACE Arguments step) {
    const unsigned lane_bits = HELD > 1 ? 0 : step.lane_bits, sharer_bits = HELD > 1 ? 0 : step.sharer_bits;
    const unsigned lanes = 1 << lane_bits, sharers = 1 << sharer_bits, per_block = THREADS >> sharer_bits;
    const unsigned split = step.splits > 1 ? blockIdx.x / unsigned(step.output_blocks) : 0;
    const unsigned sharer = threadIdx.x >> lane_bits & (sharers - 1);
    const Count output = (blockIdx.x - split * step.output_blocks) * HELD * per_block +
                         (threadIdx.x >> (lane_bits + sharer_bits) << lane_bits) + (threadIdx.x & (lanes - 1));
    Offsets<Offset> starts[HELD] = {};
    Count outputs[HELD];
    FOR_EACH(i, HELD) outputs[i] = output + i * per_block;
    add_offsets(starts, outputs, step.loops, step.output_loops);
    void* const left = resolve<void>(step.addresses.left);
    void* const right = resolve<void>(step.addresses.right);
    void* const result = resolve<void>(step.addresses.result);
    await_predecessors();

    Sum sums[HELD];
    FOR_EACH(i, HELD) sums[i] = Sum{zero()};
    const Count stride = step.splits << sharer_bits;
    // Adding a small term to a large total loses digits, so a long sum is a sum of short ones.
#pragma unroll 1
    for (Count term = (split << sharer_bits) + sharer; term < step.terms;) {
        Sum chunk[HELD];
        FOR_EACH(i, HELD) chunk[i] = Sum{zero()};
#pragma unroll 1
        for (int done = 0; done < CHUNK && term < step.terms; done += UNROLL, term += UNROLL * stride) {
            Offsets<Offset> at[UNROLL] = {};
            Count terms[UNROLL];
            FOR_EACH(k, UNROLL) terms[k] = term + k * stride;
            add_offsets(at, terms, step.loops, step.term_loops);
            Value x[HELD][UNROLL], y[HELD][UNROLL];
            as_stored(left, step.flags & LEFT_IS_OTHER, [&](const auto* tensor) {
                FOR_EACH(i, HELD) FOR_EACH(k, UNROLL) load(x[i][k], tensor[starts[i].left + at[k].left]);
            });
            if (step.flags & HAS_RIGHT) {
                as_stored(right, step.flags & RIGHT_IS_OTHER, [&](const auto* tensor) {
                    FOR_EACH(i, HELD) FOR_EACH(k, UNROLL) load(y[i][k], tensor[starts[i].right + at[k].right]);
                });
                FOR_EACH(k, UNROLL) if (term + k * stride < step.terms) {
                    FOR_EACH(i, HELD) multiply_add(chunk[i], x[i][k], y[i][k]);
                }
            } else {
                FOR_EACH(k, UNROLL) if (term + k * stride < step.terms) {
                    FOR_EACH(i, HELD) add(chunk[i], x[i][k]);
                }
            }
        }
        FOR_EACH(i, HELD) add(sums[i], chunk[i]);
    }

    if (HELD == 1) add_across_threads(sums[0], lanes, lanes * sharers);
    if (sharer != 0) return;
    as_stored<OtherResult>(result, step.flags & RESULT_IS_OTHER, [&](auto* tensor) {
        FOR_EACH(i, HELD) if (output + i * per_block < step.outputs) {
            const Value sum = total(sums[i]);
            store<1>(tensor + (starts[i].result + Offset(split * step.split_stride)), &sum, step.flags & IS_SCALED, step.factors);
        }
    });
}
