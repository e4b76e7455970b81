// What DaCe's index expressions call, for files that do without the slow <dace/dace.h>.
#pragma once

#ifndef __DACE_RUNTIME_H

#include <type_traits>

template <class First, class... Rest>
constexpr std::common_type_t<First, Rest...> Min(First first, Rest... rest) {
    using T = std::common_type_t<First, Rest...>;
    T result = first;
    ((result = T(rest) < result ? T(rest) : result), ...);
    return result;
}

template <class First, class... Rest>
constexpr std::common_type_t<First, Rest...> Max(First first, Rest... rest) {
    using T = std::common_type_t<First, Rest...>;
    T result = first;
    ((result = T(rest) > result ? T(rest) : result), ...);
    return result;
}

template <class... Values>
constexpr auto min(Values... values) {
    return Min(values...);
}

template <class... Values>
constexpr auto max(Values... values) {
    return Max(values...);
}

template <class A, class B>
constexpr auto int_floor(A a, B b) {
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class A, class B>
constexpr auto int_ceil(A a, B b) {
    return a / b + (a % b != 0 && (a < 0) == (b < 0));
}

#endif
