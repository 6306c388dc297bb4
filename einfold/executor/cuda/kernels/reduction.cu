// A group of elementwise operations and a sum of their values, which need never be stored.
// `compute` returns a term. The sum has SUMMED_RANK loops, and goes to the last of the arrays.
// Some threads of a block, its lanes, share a sum. So may several blocks, each with its own result.

#include "chain.cuh"

constexpr int CHUNK = 16;  // Rounds that a thread adds up apart from its total, for accuracy.

struct Arguments {
    long long addresses[ARRAYS], outputs, terms;
    long long lanes, lane_step;  // The step is from one lane's thread to the next's.
    long long splits, split_stride;
    Loop kept[RANK], summed[SUMMED_RANK];
    long long is_scaled;
    Factors<Value> factors;
};

DEVICE Sum sum_of_terms(const Arguments& arguments, char* const (&starts)[ARRAYS], Index first, Index step) {
    const Index terms = arguments.terms;
    Sum sum = {zero()};
    while (first < terms) {
        Sum chunk = {zero()};
#pragma unroll 1
        for (int round = 0; round < CHUNK && first < terms; ++round, first += HELD * step) {
            char* at[HELD][ARRAYS];
            Inputs inputs[HELD];
#pragma unroll
            for (int n = 0; n < HELD; ++n) {
                if (first + n * step >= terms) continue;
#pragma unroll
                for (int array = 0; array < ARRAYS; ++array) at[n][array] = starts[array];
                advance(at[n], arguments.summed, first + n * step);
                read(inputs[n], at[n]);
            }
#pragma unroll
            for (int n = 0; n < HELD; ++n) {
                if (first + n * step < terms) add(chunk, compute(inputs[n], at[n]));
            }
        }
        add(sum, chunk);
    }
    return sum;
}

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    __shared__ Sum sums[THREADS];
    const unsigned lanes = arguments.lanes, lane_step = arguments.lane_step, splits = arguments.splits;
    const unsigned lane = threadIdx.x / lane_step % lanes, split = blockIdx.x % splits;
    const unsigned row = lane_step == 1 ? threadIdx.x / lanes : threadIdx.x % lane_step;
    const Index output = Index(blockIdx.x / splits) * (THREADS / lanes) + row;
    const bool has_output = output < Index(arguments.outputs);
    char* starts[ARRAYS];
    start_at(starts, arguments.addresses);
    advance(starts, arguments.kept, output);
    await_predecessors();
    Sum sum = {zero()};
    if (has_output) sum = sum_of_terms(arguments, starts, split * lanes + lane, splits * lanes);
    for (unsigned half = lanes / 2; half; half /= 2) {
        if (lane >= half && lane < 2 * half) sums[threadIdx.x] = sum;
        __syncthreads();
        if (lane < half) add(sum, sums[threadIdx.x + half * lane_step]);
    }
    if (has_output && lane == 0) {
        const Value value = total(sum);
        Value* const target = (Value*)(starts[ARRAYS - 1] + split * arguments.split_stride);
        store<1>(target, &value, arguments.is_scaled, arguments.factors);
    }
}
