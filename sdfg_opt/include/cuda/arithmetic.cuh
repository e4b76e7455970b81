// Lanewise arithmetic, comparisons and bit operations. Integers wrap, and no input is undefined.
#pragma once

#include "types.cuh"

namespace so {
namespace detail {

// The type to compute in: unsigned, and too wide to be promoted to int.
template <class T> using wrapping = choose<is_float<T>, T, choose<sizeof(T) == 8, uint64_t, uint32_t>>;

template <class T> SO_INLINE T magnitude(T a) {
    if constexpr (is_same<T, float>) return ::fabsf(a);
    else if constexpr (is_same<T, double>) return ::fabs(a);
    else if constexpr (is_signed<T>) return a < 0 ? T(-wrapping<T>(a)) : a;
    else return a;
}

// Dividing the smallest integer by -1 overflows, so that divisor never reaches the instruction.
template <class T> SO_INLINE T quotient(T a, T b) {
    if constexpr (is_float<T>) return a / b;
    else if (is_signed<T> && b == T(-1)) return T(-wrapping<T>(a));
    else return b == 0 ? T(0) : T(a / b);
}

template <class T> SO_INLINE T remainder(T a, T b) {
    if constexpr (is_same<T, float>) return ::fmodf(a, b);
    else if constexpr (is_same<T, double>) return ::fmod(a, b);
    else return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> SO_INLINE T power(T base, T exponent) {
    if constexpr (is_same<T, float>) return ::powf(base, exponent);
    else if constexpr (is_same<T, double>) return ::pow(base, exponent);
    else {
        if constexpr (is_signed<T>) {
            // Only 1 and -1 have a reciprocal that does not truncate to zero.
            if (exponent < 0) return base != 1 && base != -1 ? T(0) : (exponent & 1) ? base : T(1);
        }
        wrapping<T> result = 1, square = base;
        for (wrapping<T> bits = exponent; bits != 0; bits >>= 1, square *= square) {
            if (bits & 1) result *= square;
        }
        return T(result);
    }
}

template <class T> SO_INLINE T complement(T a) {
    if constexpr (is_same<T, bool>) return !a;
    else return T(~a);
}

// A negative count converts to a large one.
template <class T> SO_INLINE bool is_shift_count(T count) { return wrapping<T>(count) < 8 * sizeof(T); }

template <class T> SO_INLINE T sign_fill(T a) { return is_signed<T> ? T(a >> (8 * sizeof(T) - 1)) : T(0); }

}  // namespace detail

SO_BINARY(add, T, detail::wrapping<T>(a) + detail::wrapping<T>(b))
SO_BINARY(sub, T, detail::wrapping<T>(a) - detail::wrapping<T>(b))
SO_BINARY(mul, T, detail::wrapping<T>(a) * detail::wrapping<T>(b))
SO_BINARY(div, T, detail::quotient(a, b))
SO_BINARY(fmod, T, detail::remainder(a, b))
SO_BINARY(pow, T, detail::power(a, b))
SO_UNARY(neg, T, -detail::wrapping<T>(a))
SO_UNARY(abs, T, detail::magnitude(a))

// A NaN in b fails both comparisons, and so is chosen too.
SO_BINARY(maximum, T, a >= b || a != a ? a : b)
SO_BINARY(minimum, T, a <= b || a != a ? a : b)

SO_BINARY(less, bool, a < b)
SO_BINARY(less_equal, bool, a <= b)
SO_BINARY(equal, bool, a == b)
SO_BINARY(not_equal, bool, a != b)

SO_BINARY(bit_and, T, a & b)
SO_BINARY(bit_or, T, a | b)
SO_BINARY(bit_xor, T, a ^ b)
SO_UNARY(bit_not, T, detail::complement(a))
SO_BINARY(shift_left, T, detail::is_shift_count(b) ? detail::wrapping<T>(a) << b : 0)
SO_BINARY(shift_right, T, detail::is_shift_count(b) ? a >> b : detail::sign_fill(a))

template <class T, int N> SO_INLINE Lanes<T, N> where(Lanes<bool, N> condition, Lanes<T, N> a, Lanes<T, N> b) {
    SO_UNROLLED(i, N) a.lane[i] = condition.lane[i] ? a.lane[i] : b.lane[i];
    return a;
}

}  // namespace so
