// Scales arrays by powers of two, as `Scaler` in executor/rescaling.py describes it.
// A block takes a strip: one small array, or a part of a large one, which then takes two launches.

enum Phase : long long { WHOLE, MEASURE, SHIFT };

// Its addresses are the bases of an `Address`. Of a large array, `count` is the length of a strip.
struct Array { long long source, target; int count, position; };

struct Arguments {
    long long phase, ceiling;
    long long found;                      // The largest number of each array goes here,
    long long of_strips, strips, length;  // and that of each strip of a large array here.
    Array arrays[ARRAYS];
};

struct Largest {
    Real finite = 0, spoiled = 0;  // The second is 1 once an infinity or a NaN has been seen.

    DEVICE void take(Real value) {
        if (value - value == 0) finite = maximum(finite, fabs(value));
        else spoiled = 1;
    }
    DEVICE void take(Largest other) {
        finite = maximum(finite, other.finite), spoiled = maximum(spoiled, other.spoiled);
    }
};

DEVICE Largest of_block(Largest own) {
    __shared__ Real finite[THREADS / 32], spoiled[THREADS / 32];
    for (int mask = 16; mask; mask /= 2) own.take(Largest{exchange(own.finite, mask), exchange(own.spoiled, mask)});
    if (threadIdx.x % 32 == 0) finite[threadIdx.x / 32] = own.finite, spoiled[threadIdx.x / 32] = own.spoiled;
    __syncthreads();
    for (int warp = 0; warp < THREADS / 32; ++warp) own.take(Largest{finite[warp], spoiled[warp]});
    return own;
}

// Calls `use` with this thread's share of some numbers. Loads go in batches, to fill the memory's queues.
template <class Use>
DEVICE void for_each(const Real* numbers, long long count, Use use) {
    for (long long first = threadIdx.x; first < count; first += BATCH * THREADS) {
        Real batch[BATCH];
#pragma unroll
        for (int n = 0; n < BATCH; ++n) batch[n] = first + n * THREADS < count ? numbers[first + n * THREADS] : 0;
#pragma unroll
        for (int n = 0; n < BATCH; ++n) {
            if (first + n * THREADS < count) use(first + n * THREADS, batch[n]);
        }
    }
}

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    const bool is_whole = arguments.phase == WHOLE;
    const Array array = arguments.arrays[is_whole ? blockIdx.x : 0];
    const long long start = is_whole ? 0 : (long long)blockIdx.x * array.count;
    const long long count = is_whole ? array.count : minimum<long long>(array.count, arguments.length - start);
    await_predecessors();
    const Real* const source = resolve<const Real>({array.source, 0}) + start;
    Real* const target = resolve<Real>({array.target, 0}) + start;
    Largest* const of_strips = (Largest*)global_pointer(arguments.of_strips);

    Largest largest;
    if (arguments.phase == SHIFT) {
        for (int n = threadIdx.x; n < arguments.strips; n += THREADS) largest.take(of_strips[n]);
    } else {
        for_each(source, count, [&](long long, Real value) { largest.take(value); });
    }
    largest = of_block(largest);
    if (arguments.phase == MEASURE) {
        if (threadIdx.x == 0) of_strips[blockIdx.x] = largest;
        return;
    }
    if (threadIdx.x == 0 && (is_whole || blockIdx.x == 0)) {
        resolve<Real>({arguments.found, 0})[array.position] = largest.spoiled ? -largest.finite : largest.finite;
    }
    int exponent;
    frexp(largest.finite, &exponent);
    const int bits = arguments.ceiling - exponent;
    for_each(source, count, [&](long long at, Real value) { target[at] = ldexp(value, bits); });
}
