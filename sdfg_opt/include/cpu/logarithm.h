// log, log2, log10 and log1p: x = 2^k m with m near 1, so that log(x) = k log(2) + log(m).
#pragma once

#include "exponential.h"
#include "polynomial.h"

namespace so {
namespace detail {

// The number 2^k m, with m in [0.75, 1.5). If its logarithm is not finite, k is that logarithm.
template <class V>
struct Decomposed {
    V k, m;
};

template <bool MayBeSubnormal = true, class V>
SO_INLINE Decomposed<V> decompose(V x) {
#if defined(SO_AVX512)
    constexpr int near_one = 0b0011, nan_if_negative = 0b1100;
    V m, exponent_of_x, exponent_of_m;
    SO_X86(V, "vgetmant", "%2, %1, %0", "=v"(m) : "v"(x), "n"(near_one | nan_if_negative))
    SO_X86(V, "vgetexp", "%1, %0", "=v"(exponent_of_x) : "v"(x))
    SO_X86(V, "vgetexp", "%1, %0", "=v"(exponent_of_m) : "v"(m))
    return {exponent_of_x - exponent_of_m, m};
#else
    V normal = x, bias = filled<V>(rounding_shift<V> + exponent_bias<V>);
    if constexpr (MayBeSubnormal) {
        const auto subnormal = x < smallest_normal<V>;
        normal = x * select(subnormal, filled<V>(0x1p60), filled<V>(1));
        bias += select(subnormal, filled<V>(60), V{});
    }
    // This addition carries into the exponent just when the significand is 1.5 or more.
    const Bits<V> one = Bits<V>(filled<V>(1)), lowest = Bits<V>(filled<V>(0.75));
    const Bits<V> bits = Bits<V>(normal) + (one - lowest);
    const V k = V(bits >> fraction_bits<V> | Bits<V>(filled<V>(rounding_shift<V>))) - bias;
    const V m = V((bits & (Bits<V>(filled<V>(smallest_normal<V>)) - 1)) + lowest);
    const V not_positive = select(x == 0, filled<V>(-infinity<V>), filled<V>(not_a_number<V>));
    return {select(x > 0, select(x == infinity<V>, x, k), not_positive), m};
#endif
}

// log(1 + f), for f in [-0.25, 0.5].
template <class V>
SO_INLINE V log1p_near_zero(V f) {
    if constexpr (is_single<V>) {
        return mul_add(polynomial<tables::Log>(f) * f, f, f);
    } else {
        // One division saves 13 terms. Writing the leading term 2 s as f - s f keeps its rounding error out.
        const V s = f / (f + 2), z = s * s;
        return mul_add(mul_add(polynomial<tables::LogOfRatio>(z), z, -f), s, f);
    }
}

template <class V>
SO_INLINE V log(V x) {
    const auto [k, m] = decompose(x);
    return mul_add(k, ln_2<V>, log1p_near_zero(m - 1));
}

template <class V>
SO_INLINE V log2(V x) {
    const auto [k, m] = decompose(x);
    return mul_add(log1p_near_zero(m - 1), log2_e<V>, k);
}

template <class V>
SO_INLINE V log10(V x) {
    constexpr double log10_e = 0.4342944819032518277;
    const auto [k, m] = decompose(x);
    // The second part of log10(2) makes powers of ten come out exact. An infinite k must not meet its sign.
    const V correction = at_most(at_least(k, -2000), 2000) * entry<tables::Log10Of2, V, 1>;
    return mul_add(k, entry<tables::Log10Of2, V, 0>, mul_add(log1p_near_zero(m - 1), log10_e, correction));
}

template <class V>
SO_INLINE V log1p(V x) {
    const V sum = x + 1;
    const auto [k, m] = decompose<false>(sum);
    // What the sum rounded away is at most 2. Saying so replaces the NaN that an infinite x leaves here.
    const V lost = at_most(filled<V>(2), x - (sum - 1));
    const V f = mul_add(lost, power_of_two(-at_least(at_most(k, 60), -60)), m - 1);
    return copysign(mul_add(k, ln_2<V>, log1p_near_zero(f)), x);
}

}  // namespace detail

SO_UNARY_FLOAT_FUNCTION(log)
SO_UNARY_FLOAT_FUNCTION(log2)
SO_UNARY_FLOAT_FUNCTION(log10)
SO_UNARY_FLOAT_FUNCTION(log1p)

}  // namespace so
