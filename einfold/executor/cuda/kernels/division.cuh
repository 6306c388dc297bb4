// NumPy's `floor_divide` and `remainder`. The remainder has the divisor's sign.
// They are apart because NVRTC 13.0 never finishes a function that returns a pair of them early.

// Whether a quotient that was cut off towards 0, and left this rest, is 1 above its floor.
template <class Number>
DEVICE bool is_past_floor(Number rest, Number b) { return rest != 0 && (rest < 0) != (b < 0); }

// Dividing by 0 gives 0. Dividing by -1 is apart, since the smallest integer would overflow.
template <class Integer>
DEVICE Integer integer_quotient(Integer a, Integer b) {
    if (b == 0) return 0;
    if (b < 0 && b == Integer(-1)) return 0ull - a;
    return a / b - is_past_floor<Integer>(a % b, b);
}

template <class Integer>
DEVICE Integer integer_remainder(Integer a, Integer b) {
    if (b == 0 || (b < 0 && b == Integer(-1))) return 0;
    const Integer rest = a % b;
    return is_past_floor(rest, b) ? rest + b : rest;
}

// It comes from the exact rest, because `a / b` may round up to a whole number.
template <class Real>
DEVICE Real float_quotient(Real a, Real b) {
    if (b == 0) return a / b;
    const Real rest = fmod(a, b), quotient = rint((a - rest) / b - is_past_floor(rest, b));
    return quotient == 0 ? copysign(Real(0), a / b) : quotient;
}

template <class Real>
DEVICE Real float_remainder(Real a, Real b) {
    const Real rest = fmod(a, b);
    return rest == 0 ? copysign(Real(0), b) : is_past_floor(rest, b) ? rest + b : rest;
}
