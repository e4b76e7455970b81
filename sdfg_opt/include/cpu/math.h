// The transcendental functions, lane by lane through libm.
#pragma once

#include "arithmetic.h"

#define SO_LIBM(name)                                                          \
    namespace detail {                                                         \
    template <class V>                                                         \
    SO_INLINE V name(V x) {                                                    \
        for (int i = 0; i < lane_count<V>; ++i) x[i] = __builtin_##name(x[i]); \
        return x;                                                              \
    }                                                                          \
    }                                                                          \
    SO_UNARY_FLOAT_FUNCTION(name)

namespace so {
SO_LIBM(exp)
SO_LIBM(exp2)
SO_LIBM(expm1)
SO_LIBM(log)
SO_LIBM(log2)
SO_LIBM(log10)
SO_LIBM(log1p)
SO_LIBM(tanh)
SO_LIBM(erf)
SO_LIBM(erfc)
SO_LIBM(sin)
SO_LIBM(cos)
SO_LIBM(tan)
SO_LIBM(asin)
SO_LIBM(acos)
SO_LIBM(atan)
SO_LIBM(sinh)
SO_LIBM(cosh)
SO_LIBM(asinh)
SO_LIBM(acosh)
SO_LIBM(atanh)

template <class T, int N>
SO_INLINE Vec<T, N> atan2(Vec<T, N> a, Vec<T, N> b) {
    for (int i = 0; i < N; ++i) a.raw[i] = __builtin_atan2(a.raw[i], b.raw[i]);
    return a;
}

template <class T, int N>
SO_INLINE Vec<T, N> pow(Vec<T, N> a, Vec<T, N> b) {
    for (int i = 0; i < N; ++i) a.raw[i] = __builtin_pow(a.raw[i], b.raw[i]);
    return a;
}

}  // namespace so
