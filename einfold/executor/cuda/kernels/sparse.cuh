// What the kernels of a gather share. Its tensors are FACTORS factors and then the result. The bits
// of MOVES[tensor] say which loops move it: the columns, and then each of the entries' AXES.

constexpr int TENSORS = FACTORS + 1, RESULT = FACTORS;

struct Loop { long long size, strides[TENSORS]; };

struct Arguments {
    long long values, tensors[TENSORS], indices[AXES + 1];  // The last are the rows' pointers.
    long long partial_sums, partial_rows;
    long long flag, check;  // Unless `flag` is 0, see sparse_check.cu.
    long long rows, chunks, vectors, threads, summed_positions;
    Loop columns, axes[AXES + 1], loops[SUMMED_LOOPS + KEPT_LOOPS + 1];
};

struct Places { long long at[TENSORS]; };

DEVICE constexpr bool moves(int tensor, int loop) {
    constexpr unsigned long long masks[] = {MOVES};
    return masks[tensor] >> loop & 1;
}

template <class T>
DEVICE T* array_at(long long address) { return (T*)global_pointer(address); }

template <class T>
DEVICE T product(T, T a, T b) {
    T result = {};
    multiply_add(result, a, b);
    return result;
}
template <class Real, class Plus, class Times>
DEVICE Real product(Running<Real, Plus, Times>, Real a, Real b) { return Times::of(a, b); }

// The places move to a position of COUNT loops, of which the first is the fastest.
template <int COUNT>
DEVICE Places advanced(Places places, const Loop* loops, Count position) {
#pragma unroll
    for (int n = 0; n < COUNT; ++n) {
        const Count index = n + 1 < COUNT ? position % Count(loops[n].size) : position;
        position /= Count(loops[n].size);
#pragma unroll
        for (int t = 0; t < TENSORS; ++t) places.at[t] += index * loops[n].strides[t];
    }
    return places;
}

// The factors' places move to an entry. On the axis COMPRESSED its index is the row.
DEVICE Places at_entry(const Arguments& arguments, Places places, long long entry, long long row) {
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
#pragma unroll
        for (int t = 0; t < FACTORS; ++t) {
            if (!moves(t, 1 + axis)) continue;
            const long long index = axis == COMPRESSED ? row : array_at<Index>(arguments.indices[axis])[entry];
            places.at[t] += index * arguments.axes[axis].strides[t];
        }
    }
    return places;
}

// The factors of WIDTH terms, as they are stored. Loading apart from multiplying lets a thread wait
// for several entries at once.
struct Terms { Stored value; Vector<Stored, WIDTH> factors[TENSORS]; };

DEVICE Terms load_terms(const Arguments& arguments, const Places& places, long long entry) {
    Terms terms;
    terms.value = array_at<Stored>(arguments.values)[entry];
#pragma unroll
    for (int t = 0; t < FACTORS; ++t) {
        const Stored* const source = array_at<Stored>(arguments.tensors[t]) + places.at[t];
        if (moves(t, 0)) terms.factors[t] = *(const Vector<Stored, WIDTH>*)source;
        else terms.factors[t].at[0] = *source;
    }
    return terms;
}

DEVICE void add_term(Sum& sum, const Terms& terms, int n) {
    Value weight, factor;
    load(weight, terms.value);
#pragma unroll
    for (int t = 0; t < FACTORS; ++t) {
        load(factor, terms.factors[t].at[moves(t, 0) ? n : 0]);
        if (t + 1 < FACTORS) weight = product(Sum{}, weight, factor);
    }
    if (FACTORS) multiply_add(sum, weight, factor);
    else add(sum, weight);
}
