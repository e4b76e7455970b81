// The circular functions and their inverses.
#pragma once

#include "polynomial.h"

namespace so {
namespace detail {

// The sine and cosine of r, where the argument is quadrant * pi / 2 + r. Only the quadrant's low bits are meaningful.
template <class V>
struct Angle {
    Bits<V> quadrant;
    V sine, cosine;

    SO_INLINE auto is_odd() const { return V(quadrant << (8 * sizeof(Lane<V>) - 1) | Bits<V>(filled<V>(1))) < 0; }
};

// Up to here, subtracting multiples of pi / 2 leaves r its full precision.
template <class V>
constexpr Lane<V> largest_reducible = has_fma ? by_precision<V>(1e5, 1e12) : by_precision<V>(6e3, 6e6);

template <class V>
SO_INLINE Angle<V> angle_of(V size) {
    constexpr double two_over_pi = 0.6366197723675813431;
    using HalfPi = std::conditional_t<has_fma, tables::HalfPi, tables::HalfPiInShortParts>;
    const V shifted = mul_add(size, two_over_pi, rounding_shift<V>);
    const V r = minus_multiple<HalfPi>(size, shifted - rounding_shift<V>);
    const V z = r * r;
    return {Bits<V>(shifted), mul_add(polynomial<tables::Sin>(z) * z, r, r), mul_add(polynomial<tables::Cos>(z), z, 1)};
}

template <class V>
SO_INLINE V sine_of(Angle<V> angle) {
    const Bits<V> sign = sign_of(V(angle.quadrant << (8 * sizeof(Lane<V>) - 2)));
    return flip_sign(select(angle.is_odd(), angle.cosine, angle.sine), sign);
}

// Only the lanes that need libm take its result, so that no value depends on its neighbours.
template <class V, class F>
__attribute__((noinline, cold)) V replace_huge_lanes(V result, V x, F libm) {
    for (int i = 0; i < lane_count<V>; ++i) {
        if (__builtin_fabs(x[i]) > largest_reducible<V>) result[i] = libm(x[i]);
    }
    return result;
}

template <class V, class F>
SO_INLINE V unless_huge(V result, V x, F libm) {
    return __builtin_expect(any(magnitude(x) > largest_reducible<V>), 0) ? replace_huge_lanes(result, x, libm) : result;
}

template <class V>
SO_INLINE V sin(V x) {
    const V result = flip_sign(sine_of(angle_of(magnitude(x))), sign_of(x));
    return unless_huge(result, x, [](double huge) { return __builtin_sin(huge); });
}

template <class V>
SO_INLINE V cos(V x) {
    Angle<V> angle = angle_of(magnitude(x));
    angle.quadrant += 1;
    return unless_huge(sine_of(angle), x, [](double huge) { return __builtin_cos(huge); });
}

template <class V>
SO_INLINE V tan(V x) {
    const Angle<V> angle = angle_of(magnitude(x));
    const auto odd = angle.is_odd();
    const V result = select(odd, -angle.cosine, angle.sine) / select(odd, angle.sine, angle.cosine);
    return unless_huge(flip_sign(result, sign_of(x)), x, [](double huge) { return __builtin_tan(huge); });
}

// Quarters * pi / 2 - x.
template <int Quarters, class V>
SO_INLINE V quarter_turns_minus(V x) {
    return Quarters * entry<tables::HalfPi, V, 0> - (x - Quarters * entry<tables::HalfPi, V, 1>);
}

// asin(size) up to 0.5, and above that acos(size), as 2 asin(sqrt((1 - size) / 2)).
template <class V>
SO_INLINE V asin_or_acos(V size) {
    const auto large = size > Lane<V>(0.5);
    const V z = select(large, mul_add(size, -0.5, 0.5), size * size);
    const V s = select(large, 2 * sqrt(z), size);
    return mul_add(polynomial<tables::Asin>(z) * z, s, s);
}

template <class V>
SO_INLINE V asin(V x) {
    const V size = magnitude(x), angle = asin_or_acos(size);
    return flip_sign(select(size > Lane<V>(0.5), quarter_turns_minus<1>(angle), angle), sign_of(x));
}

template <class V>
SO_INLINE V acos(V x) {
    const V size = magnitude(x), angle = asin_or_acos(size);
    const V near_ends = select(x < 0, quarter_turns_minus<2>(angle), angle);
    return select(size > Lane<V>(0.5), near_ends, quarter_turns_minus<1>(flip_sign(angle, sign_of(x))));
}

// atan(ratio) for a ratio in [0, 1], or in the `inverted` lanes atan(1 / ratio).
template <class V, class M>
SO_INLINE V atan_of_ratio(V ratio, M inverted) {
    const V z = ratio * ratio;
    const V angle = mul_add(polynomial<tables::Atan>(z) * z, ratio, ratio);
    return select(inverted, quarter_turns_minus<1>(angle), angle);
}

template <class V>
SO_INLINE V atan(V x) {
    const V size = magnitude(x);
    return flip_sign(atan_of_ratio(select(size > 1, 1 / size, size), size > 1), sign_of(x));
}

template <class V>
SO_INLINE V atan2(V y, V x) {
    const V rise = magnitude(y), run = magnitude(x);
    const auto steep = rise > run;
    const V ratio = select(steep, run, rise) / select(steep, rise, run);
    // C takes 0 / 0 as 0 here, and infinity / infinity as 1.
    const V if_equal = select(run == 0, V{}, filled<V>(1));
    const V angle = atan_of_ratio(select(rise == run, if_equal, ratio), steep);
    return flip_sign(select(copysign(filled<V>(1), x) < 0, quarter_turns_minus<2>(angle), angle), sign_of(y));
}

}  // namespace detail

SO_UNARY_FLOAT_FUNCTION(sin)
SO_UNARY_FLOAT_FUNCTION(cos)
SO_UNARY_FLOAT_FUNCTION(tan)
SO_UNARY_FLOAT_FUNCTION(asin)
SO_UNARY_FLOAT_FUNCTION(acos)
SO_UNARY_FLOAT_FUNCTION(atan)
SO_BINARY_FLOAT_FUNCTION(atan2)

}  // namespace so
