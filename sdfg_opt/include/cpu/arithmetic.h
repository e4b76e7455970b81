// Exact operations: arithmetic, comparison, selection and logic. Integers wrap, and nothing traps.
#pragma once

#include "instructions.h"
#include "vector.h"

namespace so {

template <class T, int N>
SO_INLINE Vec<T, N> add(Vec<T, N> a, Vec<T, N> b) {
    static_assert(!detail::is_bool<T>, "use bit_or on bools");
    return {a.raw + b.raw};
}

template <class T, int N>
SO_INLINE Vec<T, N> sub(Vec<T, N> a, Vec<T, N> b) {
    static_assert(!detail::is_bool<T>, "use bit_xor on bools");
    return {a.raw - b.raw};
}

template <class T, int N>
SO_INLINE Vec<T, N> mul(Vec<T, N> a, Vec<T, N> b) {
    static_assert(!detail::is_bool<T>, "use bit_and on bools");
    return {a.raw * b.raw};
}

template <class T, int N>
SO_INLINE Vec<T, N> neg(Vec<T, N> x) {
    static_assert(!detail::is_bool<T>, "use bit_not on bools");
    return {-x.raw};
}

// True is -1 in a register, so bools compare in the opposite order.
#define SO_COMPARISON(name, op)                                                          \
    template <class A, class B, int N, class T = detail::Common<A, B>>                   \
    SO_INLINE detail::Mask<T, N> name(Vec<A, N> a, Vec<B, N> b) {                        \
        const auto compare = [](auto x, auto y) SO_INLINE_LAMBDA {                       \
            return detail::Ints<decltype(x)>(detail::is_bool<T> ? y op x : x op y);      \
        };                                                                               \
        return {detail::in_pieces(compare, detail::raw_as<T>(a), detail::raw_as<T>(b))}; \
    }
SO_COMPARISON(less, <)
SO_COMPARISON(less_equal, <=)
SO_COMPARISON(equal, ==)
SO_COMPARISON(not_equal, !=)
#undef SO_COMPARISON

template <class C, class A, class B, int N, class T = detail::Common<A, B>>
SO_INLINE Vec<T, N> where(Vec<C, N> condition, Vec<A, N> a, Vec<B, N> b) {
    static_assert(detail::is_bool<C>, "the condition must be a bool vector");
    const auto select = [](auto mask, auto x, auto y) SO_INLINE_LAMBDA { return detail::select(mask, x, y); };
    const detail::Mask<T, N> mask = condition;
    return {detail::in_pieces(select, mask.raw, detail::raw_as<T>(a), detail::raw_as<T>(b))};
}

template <class A, class B, int N, class T = detail::Common<A, B>>
SO_INLINE Vec<T, N> bit_and(Vec<A, N> a, Vec<B, N> b) {
    return {detail::raw_as<T>(a) & detail::raw_as<T>(b)};
}

template <class A, class B, int N, class T = detail::Common<A, B>>
SO_INLINE Vec<T, N> bit_or(Vec<A, N> a, Vec<B, N> b) {
    return {detail::raw_as<T>(a) | detail::raw_as<T>(b)};
}

template <class A, class B, int N, class T = detail::Common<A, B>>
SO_INLINE Vec<T, N> bit_xor(Vec<A, N> a, Vec<B, N> b) {
    return {detail::raw_as<T>(a) ^ detail::raw_as<T>(b)};
}

template <class T, int N>
SO_INLINE Vec<T, N> bit_not(Vec<T, N> x) {
    return {~x.raw};
}

template <class T, int N>
SO_INLINE Vec<T, N> abs(Vec<T, N> x) {
    if constexpr (std::is_floating_point_v<T>) {
        return {detail::magnitude(x.raw)};
    } else {
        return so::where(so::less(x, splat<T, N>(0)), so::neg(x), x);
    }
}

// -|x|, in one instruction.
template <class T, int N>
SO_INLINE Vec<T, N> minus_abs(Vec<T, N> x) {
    using V = typename Vec<T, N>::Raw;
    return {V(detail::Bits<V>(x.raw) | detail::Bits<V>(detail::filled<V>(-0.0)))};
}

// NaN in either operand gives NaN. Testing only `b` for it costs nothing when `b` is a constant.
template <class A, class B, int N, class T = detail::Common<A, B>>
SO_INLINE Vec<T, N> maximum(Vec<A, N> a, Vec<B, N> b) {
    if constexpr (std::is_floating_point_v<T>) {
        const auto larger = [](auto x, auto y)
                                SO_INLINE_LAMBDA { return detail::select(y != y, y, detail::at_least(x, y)); };
        return {detail::in_registers(larger, a.raw, b.raw)};
    } else {
        return so::where(so::less(a, b), b, a);
    }
}

template <class A, class B, int N, class T = detail::Common<A, B>>
SO_INLINE Vec<T, N> minimum(Vec<A, N> a, Vec<B, N> b) {
    if constexpr (std::is_floating_point_v<T>) {
        const auto smaller = [](auto x, auto y)
                                 SO_INLINE_LAMBDA { return detail::select(y != y, y, detail::at_most(x, y)); };
        return {detail::in_registers(smaller, a.raw, b.raw)};
    } else {
        return so::where(so::less(b, a), b, a);
    }
}

template <class T, int N>
SO_INLINE detail::Mask<T, N> signbit(Vec<T, N> x) {
    if constexpr (std::is_floating_point_v<T>) {
        using Integer = detail::Signed<sizeof(T)>;
        return so::signbit(Vec<Integer, N>{detail::Raw<Integer, N>(x.raw)});
    } else {
        return so::less(x, splat<T, N>(0));
    }
}

SO_UNARY_FLOAT_FUNCTION(sqrt)
SO_UNARY_FLOAT_FUNCTION(floor)
SO_UNARY_FLOAT_FUNCTION(ceil)
SO_UNARY_FLOAT_FUNCTION(rint)
SO_UNARY_FLOAT_FUNCTION(trunc)
SO_BINARY_FLOAT_FUNCTION(copysign)

// Integers truncate; dividing one by zero gives zero, and the most negative one divided by -1 wraps.
template <class T, int N>
SO_INLINE Vec<T, N> div(Vec<T, N> a, Vec<T, N> b) {
    if constexpr (std::is_floating_point_v<T>) {
        return {a.raw / b.raw};
    } else {
        const auto zero = splat<T, N>(0), one = splat<T, N>(1);
        const auto by_zero = so::equal(b, zero);
        if constexpr (std::is_signed_v<T>) {
            const auto by_minus_one = so::equal(b, so::neg(one));
            a = so::where(by_minus_one, so::neg(a), a);
            b = so::where(by_minus_one, one, b);
        }
        return {so::where(by_zero, zero, a).raw / so::where(by_zero, one, b).raw};
    }
}

namespace detail {

template <class V>
__attribute__((noinline, cold)) V fmod_by_libm(V a, V b) {
    for (int i = 0; i < lane_count<V>; ++i) a[i] = __builtin_fmod(a[i], b[i]);
    return a;
}

template <class V>
SO_INLINE V fmod(V a, V b) {
    if constexpr (has_fma) {
        const V dividend = magnitude(a), divisor = magnitude(b);
        const V quotient = trunc(dividend / divisor);
        if (__builtin_expect(any(quotient >= by_precision<V>(0x1p23, 0x1p52)), 0)) return fmod_by_libm(a, b);
        // The product is exact inside the FMA. A quotient that was rounded up to an integer is one too large.
        const V rest = select(dividend < divisor, dividend, mul_add(-quotient, divisor, dividend));
        return copysign(select(rest < 0, rest + divisor, rest), a);
    } else {
        return fmod_by_libm(a, b);
    }
}

// Whether a shift by `count` stays inside the type.
template <class T, int N>
SO_INLINE Mask<T, N> is_shift_count(Vec<T, N> count) {
    using U = Unsigned<sizeof(T)>;
    return so::less(Vec<U, N>{Raw<U, N>(count.raw)}, splat<U, N>(8 * sizeof(T)));
}

}  // namespace detail

// The remainder with the sign of `a`. For integers, a zero divisor gives zero.
template <class T, int N>
SO_INLINE Vec<T, N> fmod(Vec<T, N> a, Vec<T, N> b) {
    if constexpr (std::is_floating_point_v<T>) {
        return {detail::in_registers([](auto x, auto y) SO_INLINE_LAMBDA { return detail::fmod(x, y); }, a.raw, b.raw)};
    } else {
        return so::where(so::equal(b, splat<T, N>(0)), b, so::sub(a, so::mul(so::div(a, b), b)));
    }
}

// A count that is negative or at least the type's width shifts every bit out, as in PyTorch.
template <class T, int N>
SO_INLINE Vec<T, N> shift_left(Vec<T, N> x, Vec<T, N> count) {
    using V = typename Vec<T, N>::Raw;
    const V shifted = V(detail::Bits<V>(x.raw) << detail::Bits<V>(count.raw & T(8 * sizeof(T) - 1)));
    return so::where(detail::is_shift_count(count), Vec<T, N>{shifted}, splat<T, N>(0));
}

template <class T, int N>
SO_INLINE Vec<T, N> shift_right(Vec<T, N> x, Vec<T, N> count) {
    const auto in_range = detail::is_shift_count(count);
    const Vec<T, N> shifted{x.raw >> so::where(in_range, count, splat<T, N>(8 * sizeof(T) - 1)).raw};
    return std::is_signed_v<T> ? shifted : so::where(in_range, shifted, splat<T, N>(0));
}

}  // namespace so
