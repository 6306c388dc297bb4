// Any step, with its loops as arguments. It is slow, but one compiled kernel serves every shape,
// so the first call of a large network need not wait for hundreds of kernels to be compiled.

struct Loop { unsigned size; int left, right, result, step, overlap; };
struct Arguments {
    Addresses addresses;
    unsigned outputs, terms, kept_loops, summed_loops, sum_threads, splits, split_stride, padding;
    Loop loops[MOST_LOOPS];  // The kept ones, and then the summed. Strides are for a step of 1.
};

DEVICE Offsets<int> offsets_at(const Loop* loops, unsigned count, unsigned index) {
    Offsets<int> offsets = {};
    for (unsigned n = 0; n < count; ++n) {
        const Loop& loop = loops[n];
        const unsigned rest = n + 1 < count ? index / loop.size : 0, digit = index - rest * loop.size;
        const int position = digit * loop.step - (digit + 1 == loop.size ? loop.overlap : 0);
        offsets.left += position * loop.left;
        offsets.right += position * loop.right;
        offsets.result += position * loop.result;
        index = rest;
    }
    return offsets;
}

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments step) {
    const unsigned split = blockIdx.x % step.splits, sharer = threadIdx.x % step.sum_threads;
    const unsigned output = blockIdx.x / step.splits * (THREADS / step.sum_threads) + threadIdx.x / step.sum_threads;
    const auto start = offsets_at(step.loops, step.kept_loops, output < step.outputs ? output : 0);
    const Left* left = resolve<const Left>(step.addresses.left) + start.left;
    const Right* right = resolve<const Right>(step.addresses.right) + start.right;
    Result* result = resolve<Result>(step.addresses.result) + start.result;
    await_predecessors();

    Sum sum{zero()}, chunk{zero()};
    const unsigned stride = step.sum_threads * step.splits;
    for (unsigned term = split * step.sum_threads + sharer, done = 1; term < step.terms; term += stride, ++done) {
        const auto at = offsets_at(step.loops + step.kept_loops, step.summed_loops, term);
        Value x, y;
        convert(x, left[at.left]);
        if constexpr (HAS_RIGHT) {
            convert(y, right[at.right]);
            multiply_add(chunk, x, y);
        } else {
            add(chunk, x);
        }
        if (done % CHUNK == 0) {
            add(sum, chunk);
            chunk = Sum{zero()};
        }
    }
    add(sum, chunk);
    for (unsigned mask = 1; mask < step.sum_threads; mask *= 2) add(sum, exchange(sum, mask));
    if (sharer == 0 && output < step.outputs) {
        convert(result[split * step.split_stride], total(sum));
    }
}
