// Leaves one call's addresses in the table from which a graph's kernels read them.
// They do so before they wait for their predecessors, so this never lets them start early.

struct Arguments { long long table, count, addresses[ADDRESSES]; };

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    long long* const table = (long long*)global_pointer(arguments.table);
    for (int n = threadIdx.x; n < arguments.count; n += THREADS) table[n] = arguments.addresses[n];
}
