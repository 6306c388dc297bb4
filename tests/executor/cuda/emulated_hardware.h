// kernels/hardware.cuh for a CPU. A block's threads are coroutines that take turns from one
// barrier to the next, so an exchange within a warp must be reached by the whole block.

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE inline
#define KERNEL(threads, blocks) static void
#define IN_PLACE
#define __shared__ static
#define DYNAMIC_SHARED(name) char* const name = dynamic_shared
#define HAS_ASYNC_COPIES 1

static struct { unsigned x; } threadIdx, blockIdx;
static char* dynamic_shared;
static jmp_buf scheduler, resumptions[512];  // Unlike `swapcontext`, a jump makes no system call.

inline void __syncthreads() {
    if (!_setjmp(resumptions[threadIdx.x])) _longjmp(scheduler, 1);
}

// Every thread's value, by lane, for the calling thread's warp.
template <class T>
const T* publish(T value) {
    static T values[512];
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    return values + threadIdx.x / 32 * 32;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) { return publish(value)[threadIdx.x % 32 ^ mask]; }

template <class Real>
void warp_multiply_add(Real& upper0, Real& upper1, Real& lower0, Real& lower1, Real upper, Real lower, Real right) {
    struct Fragment { Real upper, lower, right; };
    const Fragment* lanes = publish(Fragment{upper, lower, right});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int k = 0; k < 4; ++k) {
        upper0 += lanes[4 * g + k].upper * lanes[8 * t + k].right;
        upper1 += lanes[4 * g + k].upper * lanes[8 * t + 4 + k].right;
        lower0 += lanes[4 * g + k].lower * lanes[8 * t + k].right;
        lower1 += lanes[4 * g + k].lower * lanes[8 * t + 4 + k].right;
    }
}

inline void* global_pointer(long long address) { return (void*)address; }
inline void await_predecessors() {}
template <class T>
T high_product(T a, T b) { return (unsigned __int128)a * b >> 8 * sizeof(T); }
inline float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_float16(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

#define REAL template <class Real> Real
REAL maximum(Real a, Real b) { return a >= b || a != a ? a : b; }
REAL minimum(Real a, Real b) { return a <= b || a != a ? a : b; }
REAL exponential(Real x) { return __builtin_exp(x); }
REAL log1p(Real x) { return __builtin_log1p(x); }
REAL exp(Real x) { return __builtin_exp(x); }
REAL log(Real x) { return __builtin_log(x); }
REAL sqrt(Real x) { return __builtin_sqrt(x); }
REAL tanh(Real x) { return __builtin_tanh(x); }
REAL sin(Real x) { return __builtin_sin(x); }
REAL cos(Real x) { return __builtin_cos(x); }
REAL frexp(Real x, int* bits) { return __builtin_frexp(x, bits); }
REAL ldexp(Real x, int bits) { return __builtin_ldexp(x, bits); }
REAL fabs(Real x) { return __builtin_fabs(x); }
REAL expm1(Real x) { return __builtin_expm1(x); }
REAL rint(Real x) { return __builtin_rint(x); }
REAL isfinite(Real x) { return __builtin_isfinite(x); }
REAL pow(Real a, Real b) { return __builtin_pow(a, b); }
REAL fmod(Real a, Real b) { return __builtin_fmod(a, b); }
REAL copysign(Real a, Real b) { return __builtin_copysign(a, b); }
REAL fmin(Real a, Real b) { return __builtin_fmin(a, b); }

// A GPU would fault where a promise of alignment is broken.
inline const void* checked(const void* pointer, int bytes) {
    if ((unsigned long long)pointer % bytes) abort();
    return pointer;
}

template <bool TRANSPOSED, int COUNT>
void warp_load_matrices(unsigned (&pairs)[COUNT], const void* line) {
    const auto* lines = publish((const unsigned short*)checked(line, 16));
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int m = 0; m < COUNT; ++m) {
        const auto at = [&](int n) { return unsigned(TRANSPOSED ? lines[8 * m + n][g] : lines[8 * m + g][n]); };
        pairs[m] = at(2 * t) | at(2 * t + 1) << 16;
    }
}

template <bool IS_BFLOAT16>
void warp_multiply_add_halves(float& upper0, float& upper1, float& lower0, float& lower1,
                              const unsigned (&left)[4], const unsigned (&right)[2]) {
    const auto half = [](unsigned pair, int n) {
        const unsigned short bits = pair >> 16 * n;
        return IS_BFLOAT16 ? __uint_as_float(bits << 16) : from_float16(bits);
    };
    for (int m = 0; m < 2; ++m) {
        for (int n = 0; n < 2; ++n) {
            warp_multiply_add(upper0, upper1, lower0, lower1, half(left[2 * m], n), half(left[2 * m + 1], n), half(right[m], n));
        }
    }
}

template <int BYTES>
void start_copy(void* target, const void* source, bool valid) {
    checked(target, BYTES);
    if (valid) memcpy(target, checked(source, BYTES), BYTES);
    else memset(target, 0, BYTES);
}
inline void end_group_of_copies() {}
template <int STILL_PENDING>
void await_groups_of_copies() {}

template <class Argument>
void run_grid(void (*kernel)(Argument), unsigned blocks, unsigned threads, unsigned shared_bytes,
              const char* bytes) {
    constexpr int STACK_BYTES = 1 << 16;
    static void (*entry)(Argument);
    static Argument argument;
    static bool finished[512];
    entry = kernel;
    memcpy(&argument, bytes, sizeof argument);
    static char* const stacks = (char*)malloc(512 * STACK_BYTES);
    static unsigned started = 0;
    for (; started < threads; ++started) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks + started * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&context, [] {
            for (;;) __syncthreads(), entry(argument), finished[threadIdx.x] = true;
        }, 0);
        threadIdx.x = started;
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    dynamic_shared = (char*)malloc(shared_bytes + 1);
    dynamic_shared[shared_bytes] = 42;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        memset(dynamic_shared, 0xff, shared_bytes);  // NaN, which shows if it is ever added.
        memset(finished, false, sizeof finished);
        for (bool running = true; running;) {
            running = false;
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
                if (finished[threadIdx.x]) continue;
                running = true;
                if (!_setjmp(scheduler)) _longjmp(resumptions[threadIdx.x], 1);
            }
        }
    }
    if (dynamic_shared[shared_bytes] != 42) abort();
    free(dynamic_shared);
}

#define ENTRY                                                                                       \
    extern "C" void launch(unsigned blocks, unsigned threads, unsigned shared, const char* bytes) { \
        run_grid(contract, blocks, threads, shared, bytes);                                         \
    }
