// erf and erfc.
#pragma once

#include "exponential.h"
#include "polynomial.h"

namespace so {
namespace detail {

template <class V>
SO_INLINE V erf(V x) {
    const V size = at_most(magnitude(x), by_precision<V>(4, 6));  // From there on, the result rounds to 1.
    const V near_zero = mul_add(polynomial<tables::ErfNearZero>(size * size), size, size);

    const V exponent = polynomial<tables::ErfTail>(size - 1);
    const V n = (exponent + rounding_shift<V>)-rounding_shift<V>;
    const V tail = mul_add(-exp2_near_zero(exponent - n), power_of_two(n), 1);
    return flip_sign(select(size >= 1, tail, near_zero), sign_of(x));
}

template <class V>
SO_INLINE V erfc(V x) {
    const V size = at_most(magnitude(x), by_precision<V>(10.1, 27.3));  // From there on, the result rounds to 0.
    // The exponential would magnify the rounding error of a plain square.
    const Extended<V> square = extended_product(size, size);
    const auto [n, r] = octaves_of(-square.high);
    const V estimate = exp_near_zero(r - square.low) / mul_add(size, 2, 1);
    const V t = (size - 2) / (size + 2);
    const V result = scaled(mul_add(polynomial<tables::Erfc>(t), estimate, estimate), n);
    return select(x < 0, 2 - result, result);
}

}  // namespace detail

SO_UNARY_FLOAT_FUNCTION(erf)
SO_UNARY_FLOAT_FUNCTION(erfc)

}  // namespace so
