// What a thread keeps in registers as it goes along a row: fetched vectors, and running totals.
#pragma once

#include "arithmetic.cuh"
#include "functions.cuh"
#include "memory.cuh"
#include "reductions.cuh"

#include "../common/accumulation.h"

namespace so {

// An array that a single declaration makes. It stays in registers if every loop over it is unrolled.
template <class T, int Count> struct Slots {
    T slot[Count];
    SO_INLINE T& operator[](int at) { return slot[at]; }
};

// A vector as it lies in memory. Fetching does not touch the bits, so a thread's loads are all under way at once.
template <class S, int N> struct Fetched {
    detail::Words<N * sizeof(S)> words;

    SO_INLINE void fetch(const S* address, UpTo n) {
        if (detail::is_wide<N>(address, n)) words = detail::read_words<N * sizeof(S)>(address);
        else words = detail::pack<S, N>(gather<N>(address, 1, n));
    }
    SO_INLINE Vec<S, N> value() const { return detail::unpack<S, N>(words); }
};

template <class S> struct Fetched<S, 1> {
    S element = {};

    SO_INLINE void fetch(const S* address, UpTo) { element = *address; }
    SO_INLINE Vec<S, 1> value() const { return splat<S, 1>(detail::widen(element)); }
};

namespace detail {

template <class T, int N> SO_INLINE Lanes<T, N> masked(Lanes<T, N> value, int n, T rest) {
    if (n >= N) return value;
    SO_UNROLLED(i, N) value.lane[i] = i < n ? value.lane[i] : rest;
    return value;
}

}  // namespace detail

// A `Total` of so few vectors that it needs no tiers. Lanes beyond a count hold anything, and must not be stored.
template <class Op, class T, int N> struct ShortTotal {
    Vec<T, N> total;

    SO_INLINE void start(T neutral) { total = splat<T, N>(neutral); }
    template <class Count> SO_INLINE void include(Vec<T, N> value, Count) { total = Op::apply(total, value); }
    SO_INLINE Vec<T, N> lanewise() const { return total; }
};

// The sum of exp(value - shift), for a shift that is known only afterwards. Terms are taken relative to the largest
// value so far, and the sum is rescaled when that grows.
template <class T, int N> struct ExponentialTotal {
    Total<Add, T, N, 1> sum;
    T peak, pivot;

    SO_INLINE static Vec<T, 1> exponential(T value) { return so::exp(splat<T, 1>(value)); }

    SO_INLINE void start() { sum.start(0), peak = -infinity<T>(), pivot = 0; }
    SO_INLINE void include(Vec<T, N> value, int n) {
        value = detail::masked(value, n, -infinity<T>());
        const T top = fold_lanes<Maximum>(value).lane[0];
        if (top > peak) {
            // An infinite value makes the sum infinite whatever the pivot is.
            const T next = top == infinity<T>() ? pivot : top;
            const auto factor = exponential(peak == -infinity<T>() ? peak : pivot - next);
            sum.recent = mul(sum.recent, factor), sum.earlier = mul(sum.earlier, factor);
            sum.earliest = mul(sum.earliest, factor), peak = top, pivot = next;
        }
        sum.include(so::exp(sub(value, splat<T, N>(pivot))), Full{});
    }
    SO_INLINE Vec<T, 1> result(Vec<T, 1> shift) const { return mul(sum.result(), exponential(peak - shift.lane[0])); }
};

}  // namespace so
