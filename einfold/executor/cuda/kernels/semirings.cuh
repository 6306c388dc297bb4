// Running sums. Each kernel names a `Value`, a `Sum` of such values, and `zero()`, the empty sum.
// `Sum{value}` is a sum of one term, `add` and `multiply_add` extend it, and `total` ends it.

// In sum-product a value is its own sum.
template <class Value>
DEVICE Value total(Value sum) { return sum; }

// The operations, by the names of NumPy's ufuncs. Each passes a NaN on.
struct Add { template <class Real> static DEVICE Real of(Real a, Real b) { return a + b; } };
struct Multiply { template <class Real> static DEVICE Real of(Real a, Real b) { return a * b; } };
struct Maximum { template <class Real> static DEVICE Real of(Real a, Real b) { return maximum(a, b); } };
struct Minimum { template <class Real> static DEVICE Real of(Real a, Real b) { return minimum(a, b); } };
struct Logaddexp;

template <class Real, class Plus, class Times>
struct Running {
    Real value;

    DEVICE void add(Real term) { value = Plus::of(value, term); }
    DEVICE void add(Running other) { add(other.value); }
    DEVICE Real total() const { return value; }
    DEVICE Running exchanged(int mask) const { return {exchange(value, mask)}; }
};

// A sum of exponentials, as its largest exponent and the other terms in units of that one. So
// nothing overflows, no term that matters underflows, and a term takes one exponential.
template <class Real, class Times>
struct Running<Real, Logaddexp, Times> {
    Real largest, others;

    // The smaller term in units of the larger. It is 1 for equal infinities, whose distance is NaN.
    DEVICE Real ratio_to(Real term) const { return exponential(fmin(-fabs(term - largest), Real(0))); }

    DEVICE void add(Real term) {
        const Real ratio = ratio_to(term);
        others = others * (term > largest ? ratio : Real(1)) + ratio;
        largest = maximum(largest, term);
    }
    DEVICE void add(Running other) {
        const Real ratio = ratio_to(other.largest);
        others = other.largest > largest ? other.others + (others + 1) * ratio
                                         : others + (other.others + 1) * ratio;
        largest = maximum(largest, other.largest);
    }
    DEVICE Real total() const { return largest + log1p(others); }
    DEVICE Running exchanged(int mask) const { return {exchange(largest, mask), exchange(others, mask)}; }
};

#define RUNNING template <class Real, class Plus, class Times> DEVICE
RUNNING void add(Running<Real, Plus, Times>& sum, Real term) { sum.add(term); }
RUNNING void add(Running<Real, Plus, Times>& sum, Running<Real, Plus, Times> other) { sum.add(other); }
RUNNING void multiply_add(Running<Real, Plus, Times>& sum, Real left, Real right) { sum.add(Times::of(left, right)); }
RUNNING Real total(Running<Real, Plus, Times> sum) { return sum.total(); }
RUNNING Running<Real, Plus, Times> exchange(Running<Real, Plus, Times> sum, int mask) { return sum.exchanged(mask); }
