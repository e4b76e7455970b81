// pow, for floats and for integers.
#pragma once

#include "arithmetic.h"
#include "exponential.h"
#include "logarithm.h"
#include "polynomial.h"

namespace so {
namespace detail {

// The logarithm with about ten more bits than V has: pow multiplies its error by up to 745.
template <class V>
SO_INLINE Extended<V> extended_log(Decomposed<V> x) {
    // log(m) = 2 s + 2 s^3 / 3 + s^5 P(s^2), where s = (m - 1) / (m + 1).
    const V numerator = x.m - 1;
    const Extended<V> denominator = extended_sum(filled<V>(1), x.m);
    const V inverse = 1 / denominator.high;
    const V s = numerator * inverse;
    const Extended<V> undone = extended_product(s, denominator.high);
    const V s_error = mul_add(-s, denominator.low, (numerator - undone.high) - undone.low) * inverse;

    const Extended<V> square = extended_product(s, s);
    const Extended<V> cube = extended_product(square.high, s);
    const V two_thirds = filled<V>(entry<tables::TwoThirds, V, 0>);
    const Extended<V> cubic_term = extended_product(cube.high, two_thirds);
    const Extended<V> linear = extended_sum(x.k * entry<tables::Ln2, V, 0>, s + s);
    const Extended<V> cubic = extended_sum(linear.high, cubic_term.high);

    // The small terms, smallest first. The slope 2 / (1 - z) carries the error of s into the logarithm.
    const V z = square.high;
    V low = linear.low + cubic.low + cubic_term.low;
    low = mul_add(mul_add(square.low, s, cube.low), two_thirds, low);
    low = mul_add(s_error + s_error, mul_add(z + 1, z, 1), low);
    low = mul_add(x.k, entry<tables::Ln2, V, 1>, low);
    low = mul_add(mul_add(polynomial<tables::PreciseLogOfRatio>(z), z, entry<tables::TwoThirds, V, 1>), cube.high, low);
    return extended_sum(cubic.high, low);
}

// Only the last addition rounds noticeably, so a power that the type can hold, such as 10^3, comes out exact.
template <class V>
SO_INLINE V exp_of_extended(Extended<V> x) {
    const V n = octaves_of(x.high).n;
    const V r_high = mul_add(n, -entry<tables::Ln2, V, 0>, x.high);
    const V r_low = mul_add(n, -entry<tables::Ln2, V, 1>, x.low);
    const V r = r_high + r_low;
    const Extended<V> linear = extended_sum(filled<V>(1), r_high);
    return scaled(linear.high + mul_add(polynomial<tables::Exp>(r) * r, r, linear.low + r_low), n);
}

template <class V>
SO_INLINE V float_power(V x, V y) {
    const V size = magnitude(x);
    const Decomposed<V> base = decompose(size);
    const Extended<V> logarithm = extended_log(base);
    const Extended<V> product = extended_product(select(magnitude(base.k) < infinity<V>, logarithm.high, base.k), y);
    const V low = select(magnitude(product.high) < exponent_limit<V>, mul_add(logarithm.low, y, product.low), V{});
    // C defines these two cases as 1 even when the other operand is infinite or NaN.
    const V high = select((y == 0) | (size == 1), V{}, product.high);
    const V result = exp_of_extended<V>({within_exponent_limit(high), low});

    const V half_y = y * Lane<V>(0.5);
    const V for_integer = select(rint(half_y) != half_y, copysign(result, x), result);
    const V for_fraction = select((x < 0) & (x > -infinity<V>), filled<V>(not_a_number<V>), result);
    return select(rint(y) == y, for_integer, for_fraction);
}

// A negative exponent gives zero unless the base is 1 or -1, as in PyTorch.
template <class V>
SO_INLINE V integer_power(V base, V exponent) {
    V result = filled<V>(1);
    if constexpr (std::is_signed_v<Lane<V>>) {
        result = select((exponent < 0) & (base != 1) & (base != -1), V{}, result);
        exponent = select(exponent < 0, exponent & 1, exponent);
    }
    for (; any(Raw<int32_t, sizeof(V) / 4>(exponent) != 0); exponent >>= 1) {
        result = select((exponent & 1) != 0, result * base, result);
        base *= base;
    }
    return result;
}

}  // namespace detail

template <class T, int N>
SO_INLINE Vec<T, N> pow(Vec<T, N> base, Vec<T, N> exponent) {
    const auto power = [](auto x, auto y) SO_INLINE_LAMBDA {
        if constexpr (std::is_floating_point_v<T>) {
            return detail::float_power(x, y);
        } else {
            return detail::integer_power(x, y);
        }
    };
    return {detail::in_registers(power, base.raw, exponent.raw)};
}

}  // namespace so
