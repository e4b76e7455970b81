// exp, exp2 and expm1: x = n log(2) + r with a small r, so that e^x = 2^n e^r.
#pragma once

#include "polynomial.h"

namespace so {
namespace detail {

template <class V>
constexpr Lane<V> ln_2 = 0.6931471805599453094;
template <class V>
constexpr Lane<V> log2_e = 1.4426950408889634074;

// Beyond this, e^x and 2^x are zero or infinite by a wide margin, while `scaled` still takes the exponent.
template <class V>
constexpr Lane<V> exponent_limit = by_precision<V>(170, 1400);

// 2^n, for an integer n that makes it a normal number.
template <class V>
SO_INLINE V power_of_two(V n) {
    return V(Bits<V>(n + (rounding_shift<V> + exponent_bias<V>)) << fraction_bits<V>);
}

// x 2^n, for an x near 1 and an integer n of up to twice the range of exponents.
template <class V>
SO_INLINE V scaled(V x, V n) {
#if defined(SO_AVX512)
    SO_X86(V, "vscalef", "%2, %1, %0", "=v"(x) : "v"(x), "v"(n))
    return x;
#else
    // As two factors, of which only the second can overflow or round.
    const Bits<V> both = Bits<V>(n + (rounding_shift<V> + 2 * exponent_bias<V>));
    const Bits<V> first = both >> 1;
    return x * V(first << fraction_bits<V>) * V((both - first) << fraction_bits<V>);
#endif
}

// At this exponent both of `scaled`'s factors are zero. A product that underflows to zero takes three times as long,
// and masked attention scores are all of that kind.
template <class V>
constexpr Lane<V> vanishing_exponent = -2 * exponent_bias<V>;

template <class V>
SO_INLINE V within_exponent_limit(V x, Lane<V> lowest = -exponent_limit<V>) {
    return at_least(at_most(x, exponent_limit<V>), lowest);
}

// The argument n log(2) + r, with |r| at most about log(2) / 2.
template <class V>
struct Octaves {
    V n, r;
};

template <class V>
SO_INLINE Octaves<V> octaves_of(V x) {
    const V n = mul_add(x, log2_e<V>, rounding_shift<V>) - rounding_shift<V>;
    return {n, minus_multiple<tables::Ln2>(x, n)};
}

template <class V>
SO_INLINE V exp_near_zero(V r) {
    return mul_add(mul_add(polynomial<tables::Exp>(r), r, 1), r, 1);
}

template <class V>
SO_INLINE V expm1_near_zero(V r) {
    return mul_add(polynomial<tables::Exp>(r) * r, r, r);
}

template <class V>
SO_INLINE V exp2_near_zero(V r) {
    return mul_add(polynomial<tables::Exp2>(r), r, 1);
}

template <class V>
SO_INLINE V exp(V x) {
    const auto [n, r] = octaves_of(within_exponent_limit(x, vanishing_exponent<V> * ln_2<V>));
    return scaled(exp_near_zero(r), n);
}

// The same bits as `exp` in a quarter fewer instructions, since nothing can overflow.
template <class V>
SO_INLINE V exp_of_non_positive(V x) {
#if defined(SO_AVX512)
    return exp(x);
#else
    // An even bias rounds ties as `octaves_of` does.
    constexpr Lane<V> bias = exponent_bias<V> + 65;
    x = at_least(x, -bias * ln_2<V>);
    const V shifted = mul_add(x, log2_e<V>, rounding_shift<V> + bias);
    const V r = minus_multiple<tables::Ln2>(x, shifted - (rounding_shift<V> + bias));
    return exp_near_zero(r) * V(Bits<V>(shifted) << fraction_bits<V>) * Lane<V>(0x1p-65);
#endif
}

template <class V>
SO_INLINE V exp2(V x) {
    x = within_exponent_limit(x, vanishing_exponent<V>);
    const V n = (x + rounding_shift<V>)-rounding_shift<V>;
    return scaled(exp2_near_zero(x - n), n);
}

// e^x - 1, for an x so small that 2^n is a normal number.
template <class V>
SO_INLINE V expm1_of_moderate(Octaves<V> x) {
    const V power = power_of_two(x.n);
    return mul_add(expm1_near_zero(x.r), power, power - 1);
}

template <class V>
SO_INLINE V expm1(V x) {
    const auto [n, r] = octaves_of(at_least(at_most(x, exponent_limit<V>), -40));
    // From 2^60 on, the 1 is lost in rounding, so the rest of the scaling can come after subtracting it.
    const V moderate = at_most(n, 60);
    const V rest = power_of_two(at_most(n - moderate, exponent_bias<V>));
    return copysign(expm1_of_moderate<V>({moderate, r}) * rest, x);
}

}  // namespace detail

SO_UNARY_FLOAT_FUNCTION(exp)
SO_UNARY_FLOAT_FUNCTION(exp2)
SO_UNARY_FLOAT_FUNCTION(expm1)

// For an argument that the generator knows not to be positive.
struct NotPositive {};
template <class T, int N>
SO_INLINE Vec<T, N> exp(Vec<T, N> x, NotPositive) {
    return {detail::in_registers([](auto v) SO_INLINE_LAMBDA { return detail::exp_of_non_positive(v); }, x.raw)};
}

}  // namespace so
