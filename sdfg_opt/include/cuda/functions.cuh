// Lanewise functions of floats and doubles. A float never passes through a double.
#pragma once

#include "trigonometry.cuh"

// These define `name` by the function `single` for floats, and by its namesake in CUDA for doubles.
#define SO_FUNCTION(name, single)                                                        \
    template <class T, int N> SO_INLINE Lanes<T, N> name(Lanes<T, N> a) {                \
        static_assert(detail::is_float<T>, #name " takes floats or doubles");            \
        SO_UNROLLED(i, N) {                                                              \
            if constexpr (sizeof(T) == 4) a.lane[i] = single(a.lane[i]);                 \
            else a.lane[i] = ::name(a.lane[i]);                                          \
        }                                                                                \
        return a;                                                                        \
    }

#define SO_FUNCTION_OF_TWO(name, single)                                                 \
    template <class T, int N> SO_INLINE Lanes<T, N> name(Lanes<T, N> a, Lanes<T, N> b) { \
        static_assert(detail::is_float<T>, #name " takes floats or doubles");            \
        SO_UNROLLED(i, N) {                                                              \
            if constexpr (sizeof(T) == 4) a.lane[i] = single(a.lane[i], b.lane[i]);      \
            else a.lane[i] = ::name(a.lane[i], b.lane[i]);                               \
        }                                                                                \
        return a;                                                                        \
    }

namespace so {
namespace detail {

SO_INLINE bool has_sign(float a) { return __float_as_uint(a) >> 31; }
SO_INLINE bool has_sign(double a) { return __double_as_longlong(a) < 0; }

}  // namespace detail

SO_UNARY(signbit, bool, detail::has_sign(a))
SO_FUNCTION_OF_TWO(copysign, ::copysignf)
SO_FUNCTION_OF_TWO(atan2, ::atan2f)

SO_FUNCTION(sin, detail::sine)
SO_FUNCTION(cos, detail::cosine)
SO_FUNCTION(tan, detail::tangent)

SO_FUNCTION(sqrt, ::sqrtf)
SO_FUNCTION(floor, ::floorf)
SO_FUNCTION(ceil, ::ceilf)
SO_FUNCTION(rint, ::rintf)
SO_FUNCTION(trunc, ::truncf)
SO_FUNCTION(exp, ::expf)
SO_FUNCTION(exp2, ::exp2f)
SO_FUNCTION(expm1, ::expm1f)
SO_FUNCTION(log, ::logf)
SO_FUNCTION(log2, ::log2f)
SO_FUNCTION(log10, ::log10f)
SO_FUNCTION(log1p, ::log1pf)
SO_FUNCTION(erf, ::erff)
SO_FUNCTION(erfc, ::erfcf)
SO_FUNCTION(asin, ::asinf)
SO_FUNCTION(acos, ::acosf)
SO_FUNCTION(atan, ::atanf)
SO_FUNCTION(sinh, ::sinhf)
SO_FUNCTION(cosh, ::coshf)
SO_FUNCTION(tanh, ::tanhf)
SO_FUNCTION(asinh, ::asinhf)
SO_FUNCTION(acosh, ::acoshf)
SO_FUNCTION(atanh, ::atanhf)

}  // namespace so
