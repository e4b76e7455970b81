// Conversions between storage and compute types, and between compute types.
#pragma once

#include "types.cuh"

#ifdef __CUDA_ARCH__
#define SO_ARCH __CUDA_ARCH__
#else
#define SO_ARCH 0
#endif

namespace so {
namespace detail {

template <class S> SO_INLINE compute_t<S> widen(S value) { return value; }

SO_INLINE float widen(bfloat value) { return __uint_as_float(uint32_t(value.bits) << 16); }

SO_INLINE float widen(half value) {
#if SO_ARCH
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
#else
    const uint32_t sign = (value.bits & 0x8000u) << 16, magnitude = value.bits & 0x7fffu;
    if (magnitude < 0x0400u) return __uint_as_float(sign | __float_as_uint(float(magnitude) * 0x1p-24f));
    const uint32_t extra_bias = magnitude < 0x7c00u ? 127 - 15 : 255 - 31;
    return __uint_as_float(sign | ((magnitude << 13) + (extra_bias << 23)));
#endif
}

// Drops the low `count` bits, rounding to nearest and ties to even.
SO_INLINE uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

SO_INLINE uint16_t half_bits(float value) {
#if SO_ARCH
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    if (value != value) return 0x7fff;
    const uint32_t sign = (__float_as_uint(value) >> 16) & 0x8000u;
    const float magnitude = ::fabsf(value);
    if (magnitude >= 65520.0f) return sign | 0x7c00u;
    if (magnitude < 0x1p-14f) return sign | uint32_t(::rintf(magnitude * 0x1p24f));
    return sign | round_off(__float_as_uint(magnitude) - ((127 - 15) << 23), 13);
#endif
}

SO_INLINE uint16_t bfloat_bits(float value) {
#if SO_ARCH >= 800
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    return value != value ? 0x7fff : round_off(__float_as_uint(value), 16);
#endif
}

template <class S> SO_INLINE S narrow(compute_t<S> value) {
    if constexpr (is_same<S, half>) return half{half_bits(value)};
    else if constexpr (is_same<S, bfloat>) return bfloat{bfloat_bits(value)};
    else return value;
}

// Two neighbours in memory as one word. From sm_80 on that is one instruction, whose first source is the upper half.
template <class S> SO_INLINE uint32_t narrow_pair(float low, float high) {
#if SO_ARCH >= 800
    uint32_t word;
    if constexpr (is_same<S, half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return uint32_t(narrow<S>(high).bits) << 16 | narrow<S>(low).bits;
#endif
}

// The intrinsics saturate, where a C++ cast of a value out of range is undefined. Integers that have no
// intrinsic wrap from 64 bits, so that -1.0 becomes 255 in uint8, as in PyTorch.
template <class To, class From> SO_INLINE To convert(From value) {
    constexpr bool single = is_same<From, float>;
    if constexpr (!is_float<From> || is_float<To> || is_same<To, bool>) return static_cast<To>(value);
    else if constexpr (is_same<To, int32_t>) return single ? __float2int_rz(value) : __double2int_rz(value);
    else if constexpr (is_same<To, uint64_t>) return single ? __float2ull_rz(value) : __double2ull_rz(value);
    else return static_cast<To>(single ? __float2ll_rz(value) : __double2ll_rz(value));
}

}  // namespace detail

template <class To, class T, int N> SO_INLINE Vec<To, N> cast(Lanes<T, N> value) {
    static_assert(!detail::is_short_float<To>, "cast to float, then use round_to");
    Vec<To, N> result;
    SO_UNROLLED(i, N) result.lane[i] = detail::convert<compute_t<To>>(value.lane[i]);
    return result;
}

// The value that a store to S and a load would give.
template <class S, int N> SO_INLINE Lanes<float, N> round_to(Lanes<float, N> value) {
    static_assert(detail::is_short_float<S>, "round_to takes so::half or so::bfloat");
    SO_UNROLLED(i, N) value.lane[i] = detail::widen(detail::narrow<S>(value.lane[i]));
    return value;
}

}  // namespace so
