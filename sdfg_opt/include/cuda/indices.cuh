// The unqualified functions in DaCe's index expressions, for any mix of integer types.
#pragma once

#include "types.cuh"

namespace so {
namespace detail {

// C++ would compare a negative size with blockIdx.x as unsigned.
template <class A, class B>
using common_index =
    choose<is_signed<A> == is_signed<B> || is_float<decltype(A() + B())>, decltype(A() + B()), int64_t>;

}  // namespace detail
}  // namespace so

template <class A> SO_INLINE A Min(A a) { return a; }
template <class A> SO_INLINE A Max(A a) { return a; }

template <class A, class B, class... Rest> SO_INLINE auto Min(A a, B b, Rest... rest) {
    const so::detail::common_index<A, B> left = a, right = b;
    return Min(right < left ? right : left, rest...);
}

template <class A, class B, class... Rest> SO_INLINE auto Max(A a, B b, Rest... rest) {
    const so::detail::common_index<A, B> left = a, right = b;
    return Max(left < right ? right : left, rest...);
}

template <class A, class B> SO_INLINE auto int_floor(A a, B b) {
    const so::detail::common_index<A, B> dividend = a, divisor = b, rest = dividend % divisor;
    return dividend / divisor - (rest != 0 && (rest > 0) != (divisor > 0));
}

template <class A, class B> SO_INLINE auto int_ceil(A a, B b) {
    const so::detail::common_index<A, B> dividend = a, divisor = b, rest = dividend % divisor;
    return dividend / divisor + (rest != 0 && (rest > 0) == (divisor > 0));
}

// Macros, since an overload would lose to CUDA's own min(int, unsigned), which compares as unsigned.
#define min(...) Min(__VA_ARGS__)
#define max(...) Max(__VA_ARGS__)
