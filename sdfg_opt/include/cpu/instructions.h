// Floating-point instructions that vector operators cannot express, each on one whole register.
//
// <immintrin.h> alone takes longer to compile than a kernel. Builtins are used where GCC and Clang agree on them, and
// otherwise one line of assembly, which serves every register width and both compilers.
#pragma once

#include "vector.h"

#if defined(__AVX__)
#define SO_VEX "v"
#else
#define SO_VEX ""
#endif

// Runs the float or the double form of an instruction, as V's lanes require.
#define SO_X86(V, name, operands, ...)          \
    if constexpr (is_single<V>) {               \
        asm(name "ps " operands : __VA_ARGS__); \
    } else {                                    \
        asm(name "pd " operands : __VA_ARGS__); \
    }
#define SO_NEON_UNARY(V, name, result, x)                  \
    if constexpr (is_single<V>) {                          \
        asm(name " %0.4s, %1.4s" : "=w"(result) : "w"(x)); \
    } else {                                               \
        asm(name " %0.2d, %1.2d" : "=w"(result) : "w"(x)); \
    }

namespace so::detail {

#if defined(__FMA__) || defined(SO_AVX512) || defined(__aarch64__)
constexpr bool has_fma = true;
#else
constexpr bool has_fma = false;
#endif

// The constant for V's precision.
template <class V>
constexpr Lane<V> by_precision(double for_float, double for_double) {
    return Lane<V>(is_single<V> ? for_float : for_double);
}

template <class V>
constexpr int fraction_bits = is_single<V> ? 23 : 52;
template <class V>
constexpr int exponent_bias = is_single<V> ? 127 : 1023;
template <class V>
constexpr Lane<V> infinity = __builtin_inf();
template <class V>
constexpr Lane<V> not_a_number = __builtin_nan("");
template <class V>
constexpr Lane<V> smallest_normal = by_precision<V>(0x1p-126, 0x1p-1022);

// Adding this to a small number rounds it to an integer, which then stands in the low bits of the sum.
template <class V>
constexpr Lane<V> rounding_shift = by_precision<V>(0x1.8p23, 0x1.8p52);

// Lets the functions below take a scalar wherever they take a vector.
template <class V, class X>
SO_INLINE V as_vector(X x) {
    if constexpr (std::is_arithmetic_v<X>) {
        return filled<V>(Lane<V>(x));
    } else {
        return x;
    }
}

template <class V>
SO_INLINE Bits<V> sign_of(V x) {
    return Bits<V>(x) & Bits<V>(filled<V>(-0.0));
}

template <class V>
SO_INLINE V flip_sign(V x, Bits<V> sign) {
    return V(Bits<V>(x) ^ sign);
}

template <class V>
SO_INLINE V magnitude(V x) {
    return V(Bits<V>(x) & ~Bits<V>(filled<V>(-0.0)));
}

template <class V>
SO_INLINE V copysign(V x, V sign) {
    return V(Bits<V>(magnitude(x)) | sign_of(sign));
}

// a * b + c, rounded once if `has_fma` and otherwise twice.
template <class V, class B, class C>
SO_INLINE V mul_add(V a, B factor, C addend) {
    const V b = as_vector<V>(factor);
    V c = as_vector<V>(addend);
#if __has_builtin(__builtin_elementwise_fma)
    return has_fma ? __builtin_elementwise_fma(a, b, c) : a * b + c;
#elif defined(__FMA__) || defined(SO_AVX512)
    constexpr int current_rounding = 4;
    if constexpr (is_single<V>) {
        if constexpr (sizeof(V) == 16) return __builtin_ia32_vfmaddps(a, b, c);
        if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddps256(a, b, c);
        if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, current_rounding);
    } else {
        if constexpr (sizeof(V) == 16) return __builtin_ia32_vfmaddpd(a, b, c);
        if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddpd256(a, b, c);
        if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, current_rounding);
    }
#elif defined(__aarch64__)
    if constexpr (is_single<V>) {
        asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    } else {
        asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    }
    return c;
#else
    return a * b + c;
#endif
}

// x, or `limit` if that is smaller. The result is x if either is NaN.
template <class V, class L>
SO_INLINE V at_most(V x, L limit) {
    V bound = as_vector<V>(limit);
#if defined(__AVX__)
    SO_X86(V, "vmin", "%2, %1, %0", "=" SO_REGISTER(x) : SO_REGISTER(bound), SO_REGISTER(x))
    return x;
#elif defined(__SSE2__)
    SO_X86(V, "min", "%1, %0", "+x"(bound) : "x"(x))
    return bound;
#else
    return select(bound < x, bound, x);
#endif
}

// x, or `limit` if that is larger. The result is x if either is NaN.
template <class V, class L>
SO_INLINE V at_least(V x, L limit) {
    V bound = as_vector<V>(limit);
#if defined(__AVX__)
    SO_X86(V, "vmax", "%2, %1, %0", "=" SO_REGISTER(x) : SO_REGISTER(bound), SO_REGISTER(x))
    return x;
#elif defined(__SSE2__)
    SO_X86(V, "max", "%1, %0", "+x"(bound) : "x"(x))
    return bound;
#else
    return select(bound > x, bound, x);
#endif
}

template <class V>
SO_INLINE V sqrt(V x) {
#if defined(__SSE2__)
    SO_X86(V, SO_VEX "sqrt", "%1, %0", "=" SO_REGISTER(x) : SO_REGISTER(x))
#elif defined(__aarch64__)
    SO_NEON_UNARY(V, "fsqrt", x, x)
#else
    for (int i = 0; i < lane_count<V>; ++i) x[i] = __builtin_sqrt(x[i]);
#endif
    return x;
}

// Numbered as x86 encodes them.
enum Rounding { to_nearest, downward, upward, toward_zero };

template <Rounding Mode, class V>
SO_INLINE V rounded(V x) {
#if defined(SO_AVX512)
    SO_X86(V, "vrndscale", "%2, %1, %0", "=v"(x) : "v"(x), "n"(int(Mode)))
    return x;
#elif defined(__SSE4_1__)
    SO_X86(V, SO_VEX "round", "%2, %1, %0", "=x"(x) : "x"(x), "n"(int(Mode)))
    return x;
#elif defined(__aarch64__)
    if constexpr (Mode == to_nearest) {
        SO_NEON_UNARY(V, "frintn", x, x)
    }
    if constexpr (Mode == downward) {
        SO_NEON_UNARY(V, "frintm", x, x)
    }
    if constexpr (Mode == upward) {
        SO_NEON_UNARY(V, "frintp", x, x)
    }
    if constexpr (Mode == toward_zero) {
        SO_NEON_UNARY(V, "frintz", x, x)
    }
    return x;
#else
    constexpr Lane<V> only_integers = by_precision<V>(0x1p23, 0x1p52);
    const V size = magnitude(x);
    V result = select(size < only_integers, (size + only_integers) - only_integers, size);
    if constexpr (Mode == toward_zero) result = select(result > size, result - 1, result);
    result = copysign(result, x);
    if constexpr (Mode == downward) result = select(result > x, result - 1, result);
    if constexpr (Mode == upward) result = copysign(select(result < x, result + 1, result), x);
    return result;
#endif
}

template <class V>
SO_INLINE V rint(V x) {
    return rounded<to_nearest>(x);
}

template <class V>
SO_INLINE V floor(V x) {
    return rounded<downward>(x);
}

template <class V>
SO_INLINE V ceil(V x) {
    return rounded<upward>(x);
}

template <class V>
SO_INLINE V trunc(V x) {
    return rounded<toward_zero>(x);
}

// Whether any lane of a comparison's result is set.
template <class M>
SO_INLINE bool any(M mask) {
    using Floats = Raw<float, sizeof(M) / 4>;
#if defined(SO_AVX512)
    if constexpr (sizeof(M) == 64) return __builtin_ia32_cvtd2mask512(Ints<Floats>(mask));
#endif
#if defined(__SSE2__)
    if constexpr (sizeof(M) == 32) return __builtin_ia32_movmskps256(Floats(mask));
    if constexpr (sizeof(M) == 16) return __builtin_ia32_movmskps(Floats(mask));
#else
    const auto words = Raw<uint64_t, 2>(Floats(mask));
    return words[0] | words[1];
#endif
}

}  // namespace so::detail
