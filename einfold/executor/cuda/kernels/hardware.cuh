// Everything that takes an instruction of the GPU's own. No header is included: each one would
// add its parsing time to every kernel's compilation.

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) char name[]
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

DEVICE void* global_pointer(long long address) { return __cvta_global_to_generic(address); }

// A kernel may be started while its predecessors still run, which hides the launch's latency. It
// must call this before it touches a tensor. Its own successors may then start in turn.
DEVICE void await_predecessors() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE unsigned high_product(unsigned a, unsigned b) { return __umulhi(a, b); }
DEVICE unsigned long long high_product(unsigned long long a, unsigned long long b) { return __umul64hi(a, b); }

DEVICE float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short to_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Unlike `fmax` and `fmin`, these pass a NaN on.
template <class Real>
DEVICE Real maximum(Real a, Real b) { return a >= b || a != a ? a : b; }
template <class Real>
DEVICE Real minimum(Real a, Real b) { return a <= b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
DEVICE float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// In float32 this takes two instructions, and errs by about what rounding its argument does.
DEVICE double exponential(double x) { return exp(x); }
DEVICE float exponential(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
}

#define HAS_ASYNC_COPIES (__CUDA_ARCH__ >= 800)

// Starts a copy into shared memory that bypasses the registers. Unless `valid`, it writes zeros.
template <int BYTES>
DEVICE void start_copy(void* target, const void* source, bool valid) {
    const unsigned to = __cvta_generic_to_shared(target);
    const unsigned long long from = __cvta_generic_to_global(source);
    const int length = valid ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(length));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(length), "n"(BYTES));
}

DEVICE void end_group_of_copies() {
#if HAS_ASYNC_COPIES
    asm volatile("cp.async.commit_group;");
#endif
}

template <int STILL_PENDING>
DEVICE void await_groups_of_copies() {
#if HAS_ASYNC_COPIES
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
#endif
}

// A warp adds the product of a 16 x 4 and a 4 x 8 matrix to a 16 x 8 one, in full precision.
// Lane 4g + t gives the left's rows g and g + 8 at term t, and the right's column g at term t. It
// holds the sums of those rows at columns 2t and 2t + 1.
DEVICE void warp_multiply_add(double& upper0, double& upper1, double& lower0, double& lower1,
                              double upper, double lower, double right) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+d"(upper0), "+d"(upper1), "+d"(lower0), "+d"(lower1)
        : "d"(upper), "d"(lower), "d"(right));
#endif
}

// The same in float32, with the factors rounded to TF32.
DEVICE void warp_multiply_add(float& upper0, float& upper1, float& lower0, float& lower1,
                              float upper, float lower, float right) {
#if __CUDA_ARCH__ >= 800
    const auto rounded = [](float value) {
        unsigned bits;
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
        return bits;
    };
    asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(upper0), "+f"(upper1), "+f"(lower0), "+f"(lower1)
        : "r"(rounded(upper)), "r"(rounded(lower)), "r"(rounded(right)));
#endif
}

// A warp loads 8 x 8 matrices of halves from shared memory. Lane 8m + n gives the address of line n
// of matrix m. Lane 4g + t gets elements 2t and 2t + 1 of line g, or of column g if `TRANSPOSED`.
template <bool TRANSPOSED, int COUNT>
DEVICE void warp_load_matrices(unsigned (&pairs)[COUNT], const void* line) {
    const unsigned from = __cvta_generic_to_shared(line);
#define LOAD_MATRICES(how)                                                                         \
    if constexpr (COUNT == 2)                                                                      \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0,%1}, [%2];"              \
                     : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(from));                                \
    else                                                                                           \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];"        \
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(from));
    if constexpr (TRANSPOSED) { LOAD_MATRICES(".trans") } else { LOAD_MATRICES("") }
}

// `warp_multiply_add` for 16 terms in half precision. The left's matrices are the upper and the lower
// rows at the first 8 terms, and then at the rest. The right has one for each 8 terms.
template <bool IS_BFLOAT16>
DEVICE void warp_multiply_add_halves(float& upper0, float& upper1, float& lower0, float& lower1,
                                     const unsigned (&left)[4], const unsigned (&right)[2]) {
#define MULTIPLY_HALVES(type)                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                    \
        : "+f"(upper0), "+f"(upper1), "+f"(lower0), "+f"(lower1)                                   \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    if constexpr (IS_BFLOAT16) MULTIPLY_HALVES("bf16");
    else MULTIPLY_HALVES("f16");
}
