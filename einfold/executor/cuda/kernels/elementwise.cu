// A group of elementwise operations, in one pass over memory.

#include "chain.cuh"

struct Arguments { long long addresses[ARRAYS], count; Loop loops[RANK]; };

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    const Index first = Index(blockIdx.x) * (HELD * THREADS) + threadIdx.x, count = arguments.count;
    char* at[HELD][ARRAYS];
    Inputs inputs[HELD];
    await_predecessors();
    // All the loads are under way before the first is used. A store between them might alias.
#pragma unroll
    for (int n = 0; n < HELD; ++n) {
        if (first + n * THREADS >= count) continue;
        start_at(at[n], arguments.addresses);
        advance(at[n], arguments.loops, first + n * THREADS);
        read(inputs[n], at[n]);
    }
#pragma unroll
    for (int n = 0; n < HELD; ++n) {
        if (first + n * THREADS < count) compute(inputs[n], at[n]);
    }
}
