// Each block runs a subtree of tiny steps from shared memory, one level after another.
// The steps are data, which tables.py writes, so one compiled kernel serves every network.

// An element of a tensor in global memory.
struct alignas(16) Element { long long byte_offset; int slot, is_other; };
// One output of one step. Its inputs are indices into `values`, as are the steps to each term.
struct alignas(8) Item { unsigned short left, right, first_term, terms; };
struct alignas(4) Term { unsigned short left, right; };
constexpr unsigned short NO_RIGHT = 0xffff;

// A part of the table, and the header of each subtree.
struct Span { unsigned byte_offset, count; };
struct Subtree { Span inputs, items, terms, level_ends, outputs; };

// The addresses of a run come as arguments, or in a graph from the table that `remote` leads to.
struct Arguments { long long table, remote, addresses[ADDRESSES]; };

template <class Record>
DEVICE void stage(Record* target, const char* table, Span span) {
    const Record* const source = (const Record*)(table + span.byte_offset);
#pragma unroll 4
    for (unsigned n = threadIdx.x; n < span.count; n += THREADS) target[n] = source[n];
}

KERNEL(THREADS, 1) contract(const IN_PLACE Arguments arguments) {
    const char* const table = (const char*)global_pointer(arguments.table);
    const Subtree subtree = ((const Subtree*)table)[blockIdx.x];
    const auto locate = [&](Element element) {
        const long long* remote = (const long long*)global_pointer(arguments.remote);
        const long long base = arguments.remote ? remote[element.slot] : arguments.addresses[element.slot];
        return global_pointer(base + element.byte_offset);
    };

    // The inputs' elements come first in `values`, and then each item's.
    DYNAMIC_SHARED(shared);
    Value* const values = (Value*)shared;
    Value* const made = values + subtree.inputs.count;
    Item* const items = (Item*)(shared + ((subtree.inputs.count + subtree.items.count) * sizeof(Value) + 7) / 8 * 8);
    Term* const terms = (Term*)(items + subtree.items.count);
    unsigned* const level_ends = (unsigned*)(terms + subtree.terms.count);
    stage(items, table, subtree.items);
    stage(terms, table, subtree.terms);
    stage(level_ends, table, subtree.level_ends);
    await_predecessors();

#pragma unroll 2
    for (unsigned n = threadIdx.x; n < subtree.inputs.count; n += THREADS) {
        const Element element = ((const Element*)(table + subtree.inputs.byte_offset))[n];
        if (element.is_other) load(values[n], *(const Other*)locate(element));
        else values[n] = *(const Value*)locate(element);
    }
    __syncthreads();

    unsigned done = 0;
    for (unsigned level = 0; level < subtree.level_ends.count; ++level) {
        const unsigned end = level_ends[level];
        for (unsigned n = done + threadIdx.x; n < end; n += THREADS) {
            const Item item = items[n];
            Sum sum{zero()};
#pragma unroll 4
            for (unsigned k = 0; k < item.terms; ++k) {
                const Term term = terms[item.first_term + k];
                const Value left = values[item.left + term.left];
                if (item.right == NO_RIGHT) add(sum, left);
                else multiply_add(sum, left, values[item.right + term.right]);
            }
            made[n] = total(sum);
        }
        done = end;
        __syncthreads();
    }

    const Value* const root = made + subtree.items.count - subtree.outputs.count;
    for (unsigned n = threadIdx.x; n < subtree.outputs.count; n += THREADS) {
        const Element element = ((const Element*)(table + subtree.outputs.byte_offset))[n];
        if (element.is_other) convert(*(OtherResult*)locate(element), root[n]);
        else *(Value*)locate(element) = root[n];
    }
}
