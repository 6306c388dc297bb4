// A gather whose entries are sorted by the result's row. A thread sums WIDTH columns of one row.
//
// So that no thread has a long row to itself, the entries are also cut into chunks of CHUNK. A row's
// own thread stops at the end of the chunk after its first. Each later chunk of the row has a thread
// of its own, which leaves a partial sum. STAGE 1 adds up runs of at most RUN of those, and STAGE 2
// adds the runs to the result. Nothing is atomic, so the bits are the same in every call.

#include "sparse.cuh"

using Columns = Vector<Stored, WIDTH>;

DEVICE long long end_of_own_entries(long long first) { return (first / CHUNK + 2) * CHUNK; }

// The row whose partial sum the chunk gives, or -1.
DEVICE long long row_of_chunk(const Index* pointers, long long rows, long long chunk) {
    long long low = 0, high = rows;
    while (high - low > 1) {
        const long long middle = (low + high) / 2;
        if (pointers[middle] <= chunk * CHUNK) low = middle;
        else high = middle;
    }
    return end_of_own_entries(pointers[low]) <= chunk * CHUNK ? low : -1;
}

// A row's number counts through the axes that the result has, the last fastest.
DEVICE Columns* result_at(const Arguments& arguments, long long place, Count row) {
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; --axis) {
        if (!moves(RESULT, 1 + axis)) continue;
        const Count size = arguments.axes[axis].size;
        place += (axis == COMPRESSED ? row : row % size) * arguments.axes[axis].strides[RESULT];
        row /= size;
    }
    return (Columns*)(array_at<Stored>(arguments.tensors[RESULT]) + place);
}

template <int ENTRIES>
DEVICE void add_entries(Sum* sums, const Arguments& arguments, const Places& start, long long first, long long row) {
    Terms terms[ENTRIES];
#pragma unroll
    for (int e = 0; e < ENTRIES; ++e) {
        terms[e] = load_terms(arguments, at_entry(arguments, start, first + e, row), first + e);
    }
#pragma unroll
    for (int n = 0; n < ENTRIES * WIDTH; ++n) add_term(sums[n % WIDTH], terms[n / WIDTH], n % WIDTH);
}

DEVICE void add_columns(Sum* sums, Columns columns) {
#pragma unroll
    for (int n = 0; n < WIDTH; ++n) {
        Value value;
        load(value, columns.at[n]);
        add(sums[n], value);
    }
}

KERNEL(THREADS, RESIDENT_BLOCKS) contract(const IN_PLACE Arguments arguments) {
    const Count thread = Count(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= arguments.threads) return;
    if (arguments.flag && *array_at<long long>(arguments.flag) == arguments.check) return;
    const Count vectors = arguments.vectors, chunks = arguments.chunks;
    const Count items = STAGE ? chunks : chunks + Count(arguments.rows);
    const Count vector = thread % vectors, position = KEPT_LOOPS ? thread / vectors / items : 0;
    const Count item = thread / vectors - position * items;

    Places start = advanced<KEPT_LOOPS>({}, arguments.loops + SUMMED_LOOPS, position);
#pragma unroll
    for (int t = 0; t < TENSORS; ++t) start.at[t] += moves(t, 0) * (long long)vector * WIDTH;
    Columns* const partial_sums = array_at<Columns>(arguments.partial_sums) + (long long)position * chunks * vectors + vector;
    long long* const partial_rows = array_at<long long>(arguments.partial_rows);
    Columns* target = partial_sums + (long long)item * vectors;
    Sum sums[WIDTH];
#pragma unroll
    for (int n = 0; n < WIDTH; ++n) sums[n] = Sum{zero()};

    if constexpr (STAGE == 0) {
        const Index* const pointers = array_at<Index>(arguments.indices[AXES]);
        const bool is_chunk = item < chunks;
        const long long row = is_chunk ? row_of_chunk(pointers, arguments.rows, item) : item - chunks;
        if (is_chunk && !vector && !position) partial_rows[item] = row;
        if (row < 0) return;
        const long long first = is_chunk ? (long long)item * CHUNK : pointers[row];
        const long long limit = is_chunk ? first + CHUNK : end_of_own_entries(first);
        const long long end = limit < pointers[row + 1] ? limit : pointers[row + 1];
        for (Count summed = 0; summed < (SUMMED_LOOPS ? arguments.summed_positions : 1); ++summed) {
            const Places places = advanced<SUMMED_LOOPS>(start, arguments.loops, summed);
            long long entry = first;
#pragma unroll 1
            for (; entry + UNROLL <= end; entry += UNROLL) add_entries<UNROLL>(sums, arguments, places, entry, row);
#pragma unroll 1
            for (; entry < end; ++entry) add_entries<1>(sums, arguments, places, entry, row);
        }
        if (!is_chunk) target = result_at(arguments, start.at[RESULT], row);
    } else {
        const long long row = partial_rows[item];
        const bool is_first = row >= 0 && partial_rows[item - 1] != row;  // Chunk 0 has no row.
        if (!is_first && (STAGE == 2 || row < 0 || item % RUN)) return;
        if (STAGE == 2) add_columns(sums, *(target = result_at(arguments, start.at[RESULT], row)));
        long long chunk = item;
        do {
            add_columns(sums, partial_sums[chunk * vectors]);
            chunk = STAGE == 1 ? chunk + 1 : (chunk / RUN + 1) * RUN;
        } while (chunk < chunks && partial_rows[chunk] == row && (STAGE == 2 || chunk % RUN));
    }

    Columns columns;
#pragma unroll
    for (int n = 0; n < WIDTH; ++n) convert(columns.at[n], total(sums[n]));
    *target = columns;
}
