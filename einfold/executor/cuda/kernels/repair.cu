// Works out a step's NaN outputs again without the terms that read padding, if those may be why.
// planner/cuda/repair.py describes it.

struct Arguments { Addresses addresses; Address other_inputs_sum; };

template <class Real>
DEVICE bool is_nan(Real value) { return value != value; }
template <class Real>
DEVICE bool is_nan(Complex<Real> value) { return is_nan(value.real) || is_nan(value.imag); }

KERNEL(THREADS, 1) contract(Arguments arguments) {
    const Left* const left = resolve<const Left>(arguments.addresses.left);
    const Right* const right = resolve<const Right>(arguments.addresses.right);
    Result* const result = resolve<Result>(arguments.addresses.result);
    const Value* const others = resolve<const Value>(arguments.other_inputs_sum);
    await_predecessors();
    Sum with_padding{zero()};
    multiply_add(with_padding, *others, zero());
    if (!is_nan(total(with_padding))) return;

    for (Count output = blockIdx.x * THREADS + threadIdx.x; output < OUTPUTS; output += BLOCKS * THREADS) {
        const auto start = outputs_at(output);
        Value x, y;
        convert(x, result[start.result]);
        if (!is_nan(x)) continue;
        Sum sum{zero()};
#pragma unroll 1
        for (Count term = 0; term < TERMS; ++term) {
            if (!is_inside(output, term)) continue;
            const auto at = terms_at(term);
            convert(x, left[start.left + at.left]);
            convert(y, right[start.right + at.right]);
            multiply_add(sum, x, y);
        }
        convert(result[start.result], total(sum));
    }
}
