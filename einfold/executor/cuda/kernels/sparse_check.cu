// If an index of a sparse operand is out of range, or its pointers are not in order, this writes the
// number `check` to two flags. The kernels that follow read one, and the host reads the other.

struct Arguments { long long flag, check, host_flag, indices[AXES], entries, threads, compressed, shape[AXES]; };

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    const long long thread = (long long)blockIdx.x * THREADS + threadIdx.x;
    bool is_wrong = false;
#pragma unroll
    for (int n = 0; n < AXES; ++n) {
        const long long length = arguments.shape[n];
        const Index* const held = (const Index*)global_pointer(arguments.indices[n]);
        if (n == arguments.compressed) {
            for (long long row = thread; row < length; row += arguments.threads) is_wrong |= held[row] > held[row + 1];
            if (!thread) is_wrong |= held[0] != 0 || held[length] != arguments.entries;
        } else {
#pragma unroll 8
            for (long long entry = thread; entry < arguments.entries; entry += arguments.threads) {
                is_wrong |= (unsigned long long)held[entry] >= length;
            }
        }
    }
    if (!is_wrong) return;
    *(long long*)global_pointer(arguments.flag) = arguments.check;
    *(long long*)global_pointer(arguments.host_flag) = arguments.check;
}
