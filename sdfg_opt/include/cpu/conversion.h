// Conversions between element types, and between float and the two 16-bit storage formats.
#pragma once

#include "arithmetic.h"
#include "instructions.h"
#include "vector.h"

namespace so {
namespace detail {

// `decode` turns the bit patterns of a 16-bit format into floats, and `encode` rounds floats to nearest even.

template <class H>
SO_INLINE Raw<float, lane_count<H>> decode(bfloat, H bits) {
    return Raw<float, lane_count<H>>(convert<uint32_t>(bits) << 16);
}

// The nearest bfloat, in the high 16 bits of each lane.
template <class V>
SO_INLINE Bits<V> bfloat_in_high_bits(V x) {
    const auto round = [](auto v) SO_INLINE_LAMBDA {
        const auto bits = Bits<decltype(v)>(v);
        // Rounding a NaN could carry into its sign or leave an infinity.
        return select(v != v, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1));
    };
    return in_pieces(round, x);
}

template <class V>
SO_INLINE Raw<uint16_t, lane_count<V>> encode(bfloat, V x) {
    return convert<uint16_t>(bfloat_in_high_bits(x) >> 16);
}

template <class H>
SO_INLINE Raw<float, lane_count<H>> decode(half, H bits) {
    constexpr int N = lane_count<H>;
    using V = Raw<float, N>;
    if constexpr (sizeof(V) > register_bytes) {
        return join(decode(half{}, low_half(bits)), decode(half{}, high_half(bits)));
    } else if constexpr (N < 4) {
        return resized<N>(decode(half{}, resized<4>(bits)));
    } else {
        V x;
#if defined(__F16C__) || defined(SO_AVX512)
        asm("vcvtph2ps %1, %0" : "=" SO_REGISTER(x) : SO_REGISTER(resized<(N < 8 ? 8 : N)>(bits)));
#elif defined(__aarch64__)
        asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(bits));
#else
        const auto wide = convert<int32_t>(bits);
        const auto size = wide & 0x7fff;
        const V normal = V((size << 13) + ((127 - 15) << 23));
        x = select(size < 0x400, convert<float>(size) * 0x1p-24f, normal);
        x = select(size >= 0x7c00, V(size << 13 | 0x7f800000), x);
        x = copysign(x, V(Bits<V>(wide) << 16));
#endif
        return x;
    }
}

template <class V>
SO_INLINE Raw<uint16_t, lane_count<V>> encode(half, V x) {
    const auto round = [](auto v) SO_INLINE_LAMBDA {
        using W = decltype(v);
        constexpr int N = lane_count<W>;
#if defined(__F16C__) || defined(SO_AVX512)
        Raw<uint16_t, (N < 8 ? 8 : N)> bits;
        asm("vcvtps2ph $0, %1, %0" : "=" SO_REGISTER(bits) : SO_REGISTER(v));
        return resized<N>(bits);
#elif defined(__aarch64__)
        Raw<uint16_t, N> bits;
        asm("fcvtn %0.4h, %1.4s" : "=w"(bits) : "w"(v));
        return bits;
#else
        const W size = at_most(magnitude(v), 65536);
        const Bits<W> rebiased = Bits<W>(size) - ((127 - 15) << 23);
        const Bits<W> normal = (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
        // Floats just above 0.5 are as far apart as subnormal halves, so this addition does their rounding.
        const Bits<W> subnormal = Bits<W>(size + 0.5f) & 0x7ff;
        const Bits<W> bits = select(v != v, filled<Bits<W>>(0x7e00), select(size < 0x1p-14f, subnormal, normal));
        return Raw<uint16_t, N>(convert<uint16_t>(bits | sign_of(v) >> 16));
#endif
    };
    return in_registers(round, x);
}

}  // namespace detail

// Floats truncate to integers. The result for one beyond int32 (int64, from double) or NaN depends on the processor.
template <class To, class From, int N>
SO_INLINE auto cast(Vec<From, N> x) {
    using T = detail::Compute<To>;
    constexpr bool truncates = std::is_floating_point_v<From> && std::is_integral_v<T>;
    if constexpr (detail::is_bool<T> && detail::is_bool<From>) {
        return x;
    } else if constexpr (detail::is_bool<T>) {
        return so::not_equal(x, splat<From, N>(0));
    } else if constexpr (detail::is_bool<From>) {
        return so::where(x, splat<T, N>(1), splat<T, N>(0));
    } else if constexpr (truncates && sizeof(T) < 4) {
        return so::cast<T>(so::cast<detail::Signed<sizeof(From)>>(x));
    } else if constexpr (truncates && std::is_same_v<T, uint32_t>) {
        return so::cast<T>(so::cast<int64_t>(x));
    } else if constexpr (truncates && std::is_same_v<T, uint64_t>) {
        const Vec<T, N> direct{detail::convert<T>(x.raw)};
        return so::where(so::signbit(x), so::cast<T>(so::cast<int64_t>(x)), direct);
    } else {
        return Vec<T, N>{detail::convert<T>(x.raw)};
    }
}

// The floats that a store to S and a load would give.
template <class S, int N>
SO_INLINE Vec<float, N> round_to(Vec<float, N> x) {
    if constexpr (std::is_same_v<S, bfloat>) {
        return {detail::Raw<float, N>(detail::bfloat_in_high_bits(x.raw) & 0xffff0000)};
    } else {
        return {detail::decode(S{}, detail::encode(S{}, x.raw))};
    }
}

}  // namespace so
