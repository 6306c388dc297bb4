// A group of elementwise operations, in one pass over memory. The definitions before it give
//   ARRAYS, RANK     how many arrays it reads or writes, and over how many loops;
//   Index            an unsigned type that can count the elements;
//   Inputs, read     one element of each array that is read;
//   compute          the operations, which store their results.

struct Loop { long long length, strides[ARRAYS]; };  // Strides are in bytes.
struct Arguments { long long count, addresses[ARRAYS]; Loop loops[RANK]; };  // The fastest first.

DEVICE void locate(const Arguments& arguments, Index index, char* (&at)[ARRAYS]) {
#pragma unroll
    for (int n = 0; n < ARRAYS; ++n) at[n] = (char*)global_pointer(arguments.addresses[n]);
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
        const Loop& loop = arguments.loops[axis];
        const Index rest = axis + 1 < RANK ? index / Index(loop.length) : 0;
        const long long position = index - rest * Index(loop.length);
#pragma unroll
        for (int n = 0; n < ARRAYS; ++n) at[n] += position * loop.strides[n];
        index = rest;
    }
}

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    const Index first = Index(blockIdx.x) * (HELD * THREADS) + threadIdx.x, count = arguments.count;
    char* at[HELD][ARRAYS];
    Inputs inputs[HELD];
    await_predecessors();
    // All the loads are under way before the first is used. A store between them might alias.
#pragma unroll
    for (int n = 0; n < HELD; ++n) {
        if (first + n * THREADS < count) locate(arguments, first + n * THREADS, at[n]), read(inputs[n], at[n]);
    }
#pragma unroll
    for (int n = 0; n < HELD; ++n) {
        if (first + n * THREADS < count) compute(inputs[n], at[n]);
    }
}
