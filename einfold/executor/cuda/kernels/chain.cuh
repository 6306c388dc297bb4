// What the kernels of a group of operations share. The definitions before it give
//   ARRAYS, RANK     how many arrays the group reads or writes, and how many loops count its results;
//   HELD             how many elements a thread works on at once;
//   Index, Stride    an unsigned type that can count the elements, and a signed one for strides;
//   Inputs, read     one element of each array that is read;
//   compute          the operations, which store their results.

struct Loop { long long length, strides[ARRAYS]; };  // Strides are in bytes.

DEVICE void start_at(char* (&at)[ARRAYS], const long long (&addresses)[ARRAYS]) {
#pragma unroll
    for (int n = 0; n < ARRAYS; ++n) at[n] = (char*)global_pointer(addresses[n]);
}

// Moves each array's pointer on to an index of some loops, of which the fastest comes first.
template <int COUNT>
DEVICE void advance(char* (&at)[ARRAYS], const Loop (&loops)[COUNT], Index index) {
#pragma unroll
    for (int axis = 0; axis < COUNT; ++axis) {
        const Loop& loop = loops[axis];
        const Index rest = axis + 1 < COUNT ? index / Index(loop.length) : 0;
        const Stride position = index - rest * Index(loop.length);
#pragma unroll
        for (int n = 0; n < ARRAYS; ++n) at[n] += (long long)position * Stride(loop.strides[n]);
        index = rest;
    }
}
