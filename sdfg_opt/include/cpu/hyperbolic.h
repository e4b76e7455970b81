// The hyperbolic functions and their inverses, written through expm1 and log1p so that nothing cancels near zero.
#pragma once

#include "exponential.h"
#include "logarithm.h"

namespace so {
namespace detail {

// From here on, e^-x is lost in rounding next to e^x.
template <class V>
constexpr Lane<V> one_sided = by_precision<V>(10, 20);

// From here on, 1 is lost in rounding next to x^2.
template <class V>
constexpr Lane<V> square_dominates = 0x1p28;

// e^x / 2, which is finite a little longer than e^x.
template <class V>
SO_INLINE V half_exp(Octaves<V> x) {
    return scaled(exp_near_zero(x.r), x.n - 1);
}

template <class V>
SO_INLINE V tanh(V x) {
    const V size = at_most(magnitude(x), one_sided<V>);
    const V t = expm1_of_moderate(octaves_of(size + size));
    return flip_sign(t / (t + 2), sign_of(x));
}

template <class V>
SO_INLINE V sinh(V x) {
    const V size = at_most(magnitude(x), exponent_limit<V>);
    const Octaves<V> octaves = octaves_of(size);
    const V t = expm1_of_moderate<V>({at_most(octaves.n, 60), octaves.r});
    const V two_sided = (t + t / (t + 1)) * Lane<V>(0.5);
    return flip_sign(select(size < one_sided<V>, two_sided, half_exp(octaves)), sign_of(x));
}

template <class V>
SO_INLINE V cosh(V x) {
    const V growing = half_exp(octaves_of(at_most(magnitude(x), exponent_limit<V>)));
    return growing + Lane<V>(0.25) / growing;
}

// log1p(argument), or log(2 x) where x is so large that computing the argument may have overflowed.
template <class V>
SO_INLINE V log1p_or_log_of_twice(V argument, V x) {
    const auto large = x > square_dominates<V>;
    return log1p(select(large, x - 1, argument)) + select(large, filled<V>(ln_2<V>), V{});
}

template <class V>
SO_INLINE V asinh(V x) {
    const V size = magnitude(x);
    const V argument = mul_add(size / (sqrt(mul_add(size, size, 1)) + 1), size, size);
    return flip_sign(log1p_or_log_of_twice(argument, size), sign_of(x));
}

template <class V>
SO_INLINE V acosh(V x) {
    const V t = select(x < 1, filled<V>(not_a_number<V>), x - 1);
    return log1p_or_log_of_twice(t + sqrt(mul_add(t, t, t + t)), x);
}

template <class V>
SO_INLINE V atanh(V x) {
    const V size = magnitude(x), twice = size + size;
    // This is 2 x / (1 - x), with the leading term free of rounding.
    const V argument = mul_add(size / (1 - size), twice, twice);
    return flip_sign(log1p(select(size > 1, filled<V>(not_a_number<V>), argument)) * Lane<V>(0.5), sign_of(x));
}

}  // namespace detail

SO_UNARY_FLOAT_FUNCTION(tanh)
SO_UNARY_FLOAT_FUNCTION(sinh)
SO_UNARY_FLOAT_FUNCTION(cosh)
SO_UNARY_FLOAT_FUNCTION(asinh)
SO_UNARY_FLOAT_FUNCTION(acosh)
SO_UNARY_FLOAT_FUNCTION(atanh)

}  // namespace so
