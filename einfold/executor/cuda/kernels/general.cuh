// What the general kernels share. They take a step's loops as arguments, so that one compiled
// kernel serves every shape. Whether a tensor is stored as `Other` or as `Value` is an argument too.

// One digit of a flat index. An iteration moves `step` positions, up to the position `last`.
struct Loop { Count size, multiplier, shift, step, last; Offset left, right, result; };
struct LoopRange { Count first, count; };

enum Flag : unsigned { LEFT_IS_OTHER = 1, RIGHT_IS_OTHER = 2, RESULT_IS_OTHER = 4, IS_SCALED = 8, FIRST_OWN_FLAG = 16 };

// Adds the offsets that each flat index leads to. Division is by the loop's rounded-up reciprocal.
template <int COUNT>
DEVICE void add_offsets(Offsets<Offset> (&offsets)[COUNT], Count (&indices)[COUNT], const Loop* loops, LoopRange range) {
#pragma unroll 1
    for (unsigned n = range.first; n != range.first + range.count; ++n) {
        const Loop loop = loops[n];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const Count rest = high_product(indices[i], loop.multiplier) >> loop.shift;
            const Count unbounded = (indices[i] - rest * loop.size) * loop.step;
            const Offset position = unbounded < loop.last ? unbounded : loop.last;
            offsets[i].left += position * loop.left;
            offsets[i].right += position * loop.right;
            offsets[i].result += position * loop.result;
            indices[i] = rest;
        }
    }
}

// An index past the end wraps around, so its offsets are always those of some element.
DEVICE Offsets<Offset> offsets_at(Count index, const Loop* loops, LoopRange range) {
    Offsets<Offset> offsets[1] = {};
    Count indices[1] = {index};
    add_offsets(offsets, indices, loops, range);
    return offsets[0];
}

// Calls `use` with a tensor's address, as a pointer to the type that it is stored as.
template <class Stored = Other, class Use>
DEVICE void as_stored(void* tensor, bool is_other, Use use) {
    if (!IS_SAME<Stored, Value> && is_other) use((Stored*)tensor);
    else use((Value*)tensor);
}
