// Single lanes, and what else the headers in common/ need of a target.
#pragma once

#include "arithmetic.h"
#include "vector.h"

#include "../common/combining.h"

#define SO_UNROLLED(i, count) for (int i = 0; i < (count); ++i)

namespace so {

template <class T> SO_INLINE T infinity() { return T(__builtin_inff()); }
template <class T> SO_INLINE T not_a_number() { return T(__builtin_nanf("")); }

template <class T, int N> SO_INLINE detail::Compute<T> lane(Vec<T, N> x, int i) { return x.raw[i]; }

// Combines halves pairwise, so the order depends only on N.
template <class Op, class T, int N> SO_INLINE Vec<T, 1> fold_lanes(Vec<T, N> x) {
    if constexpr (N == 1) {
        return x;
    } else {
        using Half = Vec<T, N / 2>;
        return so::fold_lanes<Op>(Op::apply(Half{detail::low_half(x.raw)}, Half{detail::high_half(x.raw)}));
    }
}

template <class Op, class T, class V> SO_INLINE void combine_atomically(T* p, V single) {
    T seen, combined;
    __atomic_load(p, &seen, __ATOMIC_RELAXED);
    do {
        combined = so::lane(Op::apply(so::splat<T, 1>(seen), single), 0);
    } while (!__atomic_compare_exchange(p, &seen, &combined, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

// What one pass over a row leaves for a later one.
template <class T, int N> struct Stash {
    alignas(64) T values[N];
};

// The same for a row of any length.
template <class T, int N> struct GrowingStash {
    alignas(64) T on_the_stack[N];
    T *values = on_the_stack, *on_the_heap = nullptr;

    SO_INLINE ~GrowingStash() {
        if (on_the_heap) __builtin_free(on_the_heap);
    }

    // False if there is not enough memory.
    SO_INLINE bool reserve(int64_t count) {
        if (count > N) values = on_the_heap = static_cast<T*>(__builtin_malloc(count * sizeof(T)));
        return values != nullptr;
    }
};

// Notes a fault in the int at `address`, which the kernel returns when it has finished.
SO_INLINE void fail(int64_t address, int fault) {
    __atomic_store_n(reinterpret_cast<int*>(address), fault, __ATOMIC_RELAXED);
}

}  // namespace so
