// Leaves one call's addresses in the table from which a graph's kernels read them.
// Some read it before `await_predecessors`, which is safe only because a graph never starts early.

struct Arguments { long long table, count, addresses[ADDRESSES]; };

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    long long* const table = (long long*)global_pointer(arguments.table);
    for (int n = threadIdx.x; n < arguments.count; n += THREADS) table[n] = arguments.addresses[n];
}
