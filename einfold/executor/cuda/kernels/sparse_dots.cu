// A gather that sums all its columns, and gives a value for each entry. `arguments.vectors`
// neighbouring threads, a power of two, share an entry.

#include "sparse.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) contract(const IN_PLACE Arguments arguments) {
    const Count thread = Count(blockIdx.x) * THREADS + threadIdx.x, lanes = arguments.vectors;
    const Count entry = thread / lanes, lane = thread % lanes;
    const bool has_entry = thread < arguments.threads;  // The others still take part in exchanges.
    Sum sum = Sum{zero()};
    for (Count summed = 0; has_entry && summed < arguments.summed_positions; ++summed) {
        const Places start = at_entry(arguments, advanced<SUMMED_LOOPS>({}, arguments.loops, summed), entry, 0);
#pragma unroll 2
        for (long long column = lane * WIDTH; column < arguments.columns.size; column += lanes * WIDTH) {
            Places places = start;
#pragma unroll
            for (int t = 0; t < FACTORS; ++t) places.at[t] += column * arguments.columns.strides[t];
            const Terms terms = load_terms(arguments, places, entry);
#pragma unroll
            for (int n = 0; n < WIDTH; ++n) add_term(sum, terms, n);
        }
    }
    for (int mask = lanes / 2; mask; mask /= 2) add(sum, exchange(sum, mask));
    if (has_entry && !lane) convert(array_at<Stored>(arguments.tensors[RESULT])[entry], total(sum));
}
