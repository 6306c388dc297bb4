// NumPy's `floor_divide` and `remainder`. The remainder has the divisor's sign.

template <class Number>
struct Division { Number quotient, remainder; };

// Dividing by 0 gives 0. Dividing by -1 is apart, since the smallest integer would overflow.
template <class Integer>
DEVICE Division<Integer> divide_integers(Integer a, Integer b) {
    if (b == 0) return {};
    if (b < 0 && b == Integer(-1)) return {Integer(0ull - a), 0};
    const Integer rest = a % b;
    const bool is_past = rest != 0 && (rest < 0) != (b < 0);
    return {Integer(a / b - is_past), Integer(is_past ? rest + b : rest)};
}

// The quotient comes from the exact remainder, because `a / b` may round up to a whole number.
template <class Real>
DEVICE Division<Real> divide_floats(Real a, Real b) {
    const Real rest = fmod(a, b), zero = 0;
    if (b == 0) return {a / b, rest};
    const bool is_past = rest != 0 && (rest < 0) != (b < 0);
    const Real quotient = rint((a - rest) / b - is_past);
    return {quotient == 0 ? copysign(zero, a / b) : quotient,
            rest == 0 ? copysign(zero, b) : is_past ? rest + b : rest};
}
