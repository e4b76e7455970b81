// Sine, cosine and tangent of a float. CUDA's own reduce large arguments with double arithmetic and an
// array in local memory; these use integers in registers.
#pragma once

#include "types.cuh"

namespace so {
namespace detail {

// An angle as quadrant * pi/2 + rest, with rest in about [-pi/4, pi/4]. Only the quadrant's low two bits count.
struct Angle {
    uint32_t quadrant;
    float rest;
};

// The binary digits of 2/pi, from 32 places before the point.
static __device__ const uint32_t two_over_pi[8] = {0,          0xa2f9836e, 0x4e441529, 0xfc2757d1,
                                                   0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab};

// Payne and Hanek's method. With x = mantissa * 2^exponent, the digits of 2/pi before place exponent - 1
// only add whole turns, and the next 96 are enough for the float nearest to a multiple of pi/2.
SO_INLINE Angle reduce_large(float x) {
    const uint32_t bits = __float_as_uint(x);
    const uint64_t mantissa = (bits & 0x7fffffu) | 0x800000u;
    const int exponent = int(bits >> 23) - 150, first = exponent + 30;
    uint64_t digits[3];
    SO_UNROLLED(i, 3) {
        const uint64_t both = uint64_t(two_over_pi[first / 32 + i]) << 32 | two_over_pi[first / 32 + i + 1];
        digits[i] = (both << (first % 32)) >> 32;
    }
    // In fixed point, with two bits before the point.
    const uint64_t quadrants = (mantissa * digits[0] << 32) + mantissa * digits[1] + (mantissa * digits[2] >> 32);
    const long long half_pi = 0x6487ed5110b4611a;
    const long long rest = __mul64hi(static_cast<long long>(quadrants << 2), half_pi);
    return {uint32_t((quadrants + (1ull << 61)) >> 62), float(rest) * 0x1p-62f};
}

// x is not negative. Infinity and NaN take the short way, where they give NaN.
SO_INLINE Angle reduce(float x) {
    if (x >= 0x1p15f && x <= 0x1.fffffep127f) return reduce_large(x);
    const float quadrant = ::rintf(x * 0x1.45f306p-1f);
    // pi/2 as a sum of three floats.
    float rest = ::fmaf(quadrant, -0x1.921fb6p0f, x);
    rest = ::fmaf(quadrant, 0x1.777a5cp-25f, rest);
    rest = ::fmaf(quadrant, 0x1.ee59dap-50f, rest);
    return {uint32_t(__float2int_rz(quadrant)), rest};
}

// Taylor series; up to pi/4 the first term left out is below a tenth of a unit in the last place.
SO_INLINE float small_sine(float x) {
    const float square = x * x;
    float sum = ::fmaf(square, 1.0f / 362880, -1.0f / 5040);
    sum = ::fmaf(square, sum, 1.0f / 120);
    sum = ::fmaf(square, sum, -1.0f / 6);
    return ::fmaf(square * x, sum, x);
}

SO_INLINE float small_cosine(float x) {
    const float square = x * x;
    float sum = ::fmaf(square, -1.0f / 3628800, 1.0f / 40320);
    sum = ::fmaf(square, sum, -1.0f / 720);
    sum = ::fmaf(square, sum, 1.0f / 24);
    sum = ::fmaf(square, sum, -0.5f);
    return ::fmaf(square, sum, 1.0f);
}

SO_INLINE float sine_of(uint32_t quadrant, float rest) {
    const float value = quadrant & 1 ? small_cosine(rest) : small_sine(rest);
    return quadrant & 2 ? -value : value;
}

SO_INLINE float sine(float x) {
    const Angle angle = reduce(::fabsf(x));
    return sine_of(angle.quadrant + 2 * (__float_as_uint(x) >> 31), angle.rest);
}

SO_INLINE float cosine(float x) {
    const Angle angle = reduce(::fabsf(x));
    return sine_of(angle.quadrant + 1, angle.rest);
}

SO_INLINE float tangent(float x) {
    const Angle angle = reduce(::fabsf(x));
    const float s = small_sine(angle.rest), c = small_cosine(angle.rest);
    const float value = (angle.quadrant & 1 ? -c : s) / (angle.quadrant & 1 ? s : c);
    return __float_as_uint(x) >> 31 ? -value : value;
}

}  // namespace detail
}  // namespace so
