// Works out a step's NaN outputs again without the terms that read padding, if those may be why.
// planner/cuda/repair.py describes it, and launches.py writes its table.

#include "general.cuh"

// The table has a record for the tensors, and then one for each axis with padding. Each is followed
// by the loops of the outputs and of the terms. An axis has its strides in place of the left input's.
struct Axis { Offset start; Count length; };
struct Arguments {
    Addresses addresses;
    Address other_inputs_sum;
    long long table;
    Count outputs, terms, output_loops, term_loops, padded_axes, blocks, flags;
};

template <class Real>
DEVICE bool is_nan(Real value) { return value != value; }
template <class Real>
DEVICE bool is_nan(Complex<Real> value) { return is_nan(value.real) || is_nan(value.imag); }

KERNEL(THREADS, 1) contract(Arguments step) {
    void* const left = resolve<void>(step.addresses.left);
    void* const right = resolve<void>(step.addresses.right);
    void* const result = resolve<void>(step.addresses.result);
    const Value* const others = resolve<const Value>(step.other_inputs_sum);
    await_predecessors();
    Sum with_padding{zero()};
    multiply_add(with_padding, *others, zero());
    if (!is_nan(total(with_padding))) return;

    const LoopRange output_loops = {0, step.output_loops}, term_loops = {step.output_loops, step.term_loops};
    const Count record_bytes = sizeof(Axis) + (step.output_loops + step.term_loops) * sizeof(Loop);
    const auto axis = [&](Count n) { return (const Axis*)global_pointer(step.table + n * record_bytes); };
    const auto loops = [&](Count n) { return (const Loop*)(axis(n) + 1); };
    const auto read = [&](void* tensor, unsigned other_flag, Offset offset) {
        Value value;
        as_stored(tensor, step.flags & other_flag, [&](const auto* stored) { load(value, stored[offset]); });
        return value;
    };
    for (Count output = blockIdx.x * THREADS + threadIdx.x; output < step.outputs; output += step.blocks * THREADS) {
        const auto start = offsets_at(output, loops(0), output_loops);
        if (!is_nan(read(result, RESULT_IS_OTHER, start.result))) continue;
        Sum sum{zero()};
        for (Count term = 0; term < step.terms; ++term) {
            bool is_inside = true;
            for (Count n = 1; is_inside && n <= step.padded_axes; ++n) {
                const Offset position = axis(n)->start + offsets_at(output, loops(n), output_loops).left +
                                        offsets_at(term, loops(n), term_loops).left;
                is_inside = Count(position) < axis(n)->length;
            }
            if (!is_inside) continue;
            const auto at = offsets_at(term, loops(0), term_loops);
            multiply_add(sum, read(left, LEFT_IS_OTHER, start.left + at.left), read(right, RIGHT_IS_OTHER, start.right + at.right));
        }
        as_stored<OtherResult>(result, step.flags & RESULT_IS_OTHER, [&](auto* stored) { convert(stored[start.result], total(sum)); });
    }
}
