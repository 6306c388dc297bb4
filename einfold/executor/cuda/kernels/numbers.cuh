// The dtypes, as they are stored and as they are computed with.
// Integers are computed with as unsigned ones of at least 32 bits, so they wrap as NumPy's do.

struct Bool { unsigned char byte; };
struct Truth { unsigned any; };
struct Float16 { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
template <class Real>
struct alignas(2 * sizeof(Real)) Complex { Real real, imag; };
template <class Real>
struct Conjugated { Complex<Real> stored; };

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

// What multiplies a kernel's tiles.
enum Unit { PLAIN_CORES, TENSOR_CORES, HALF_TENSOR_CORES };

// Neighbouring elements that move with one instruction.
template <class T, int WIDTH>
struct alignas(WIDTH * sizeof(T)) Vector { T at[WIDTH]; };

template <class To, class From>
DEVICE void convert(To& to, From from) { to = from; }
DEVICE void convert(Truth& to, Bool from) { to.any = from.byte != 0; }
DEVICE void convert(Bool& to, Truth from) { to.byte = from.any; }
template <class To>
DEVICE void convert(To& to, Bool from) { to = from.byte != 0; }
template <class To>
DEVICE void convert(To& to, Float16 from) { to = from_float16(from.bits); }
template <class To>
DEVICE void convert(To& to, BFloat16 from) { to = __uint_as_float(unsigned(from.bits) << 16); }
DEVICE void convert(Float16& to, float from) { to.bits = to_float16(from); }
DEVICE void convert(BFloat16& to, float from) {
    const unsigned bits = __float_as_uint(from);
    to.bits = from != from ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties to even.
}

// Widens an element as it is loaded.
template <class Value, class Stored>
DEVICE void load(Value& to, Stored from) { convert(to, from); }
template <class Real, class Stored>
DEVICE void load(Complex<Real>& to, Stored from) { convert(to.real, from), to.imag = 0; }
template <class Real, class Part>
DEVICE void load(Complex<Real>& to, Complex<Part> from) { to = {Real(from.real), Real(from.imag)}; }
template <class Real, class Part>
DEVICE void load(Complex<Real>& to, Conjugated<Part> from) { to = {Real(from.stored.real), Real(-from.stored.imag)}; }

template <class T>
DEVICE void add(T& sum, T term) { sum += term; }
DEVICE void add(Truth& sum, Truth term) { sum.any |= term.any; }
template <class Real>
DEVICE void add(Complex<Real>& sum, Complex<Real> term) {
    sum.real += term.real;
    sum.imag += term.imag;
}

template <class T>
DEVICE void multiply_add(T& sum, T left, T right) { sum += left * right; }
DEVICE void multiply_add(Truth& sum, Truth left, Truth right) { sum.any |= left.any & right.any; }
template <class Real>
DEVICE void multiply_add(Complex<Real>& sum, Complex<Real> left, Complex<Real> right) {
    sum.real += left.real * right.real;
    sum.real -= left.imag * right.imag;
    sum.imag += left.real * right.imag;
    sum.imag += left.imag * right.real;
}

// The value that the lane with number `lane ^ mask` passes.
template <class T>
DEVICE T exchange(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE Truth exchange(Truth value, int mask) { return {exchange(value.any, mask)}; }
template <class Real>
DEVICE Complex<Real> exchange(Complex<Real> value, int mask) {
    return {exchange(value.real, mask), exchange(value.imag, mask)};
}

// A graph outlives the arrays of one call, so there an operand's or the result's base is negative:
// the complement of the place in a table where each call leaves its address.
struct Address { long long base, byte_offset; };
struct Addresses { Address left, right, result; };

// `alpha` and `beta` have the same room in every dtype.
template <class Value>
struct Factors { alignas(16) Value alpha; alignas(16) Value beta; };

template <class Value>
DEVICE bool equals(Value value, unsigned number) { return value == number; }
DEVICE bool equals(Truth value, unsigned number) { return value.any == number; }
template <class Real>
DEVICE bool equals(Complex<Real> value, unsigned number) { return value.real == number && value.imag == 0; }

// A factor of 1 multiplies nothing, since that would make NaN of a complex infinity.
template <class Value>
DEVICE Value times(Value factor, Value value) {
    Value product = {};
    multiply_add(product, factor, value);
    return equals(factor, 1) ? value : product;
}

// Writes `alpha * sum + beta * target`. At a `beta` of 0 the target is not read.
template <int WIDTH, class Stored, class Value>
DEVICE void store(Stored* target, const Value* sums, bool is_scaled, const Factors<Value>& factors) {
    const bool accumulates = is_scaled && !equals(factors.beta, 0);
    Vector<Stored, WIDTH> vector;
    if (accumulates) vector = *(const Vector<Stored, WIDTH>*)target;
#pragma unroll
    for (int n = 0; n < WIDTH; ++n) {
        Value value = is_scaled ? times(factors.alpha, sums[n]) : sums[n], old;
        if (accumulates) load(old, vector.at[n]), add(value, times(factors.beta, old));
        convert(vector.at[n], value);
    }
    *(Vector<Stored, WIDTH>*)target = vector;
}

template <class T>
DEVICE T* resolve(Address address) {
    if (address.base < 0) address.base = *(const long long*)global_pointer(~address.base);
    return (T*)global_pointer(address.base + address.byte_offset);
}

// Where an index of some loops leads in each tensor, in elements.
template <class Offset>
struct Offsets { Offset left, right, result; };
