// Positions, reductions and computed accesses, for the CPU and for CUDA. The target's `lane`, `fold_lanes` and
// `combine_atomically` come first.
#pragma once

#include "combining.h"

namespace so {

template <int N> SO_INLINE int active_lanes(Full) { return N; }
template <int N> SO_INLINE int active_lanes(int n) { return n; }

// For a size that appears more than once in a product.
template <class Size> SO_INLINE Size whole_power(Size base, int exponent) {
    Size result = 1;
    for (int i = 0; i < exponent; ++i) result *= base;
    return result;
}

// first, first + step, first + 2 * step, ...
template <class T, int N, class First, class Step> SO_INLINE auto iota(First first, Step step) {
    T numbers[N];
    SO_UNROLLED(i, N) numbers[i] = T(i);
    return so::add(so::splat<T, N>(first), so::mul(so::gather<N>(numbers, 1, Full{}), so::splat<T, N>(step)));
}

// A single lane, N times.
template <class T, int N, class V> SO_INLINE auto spread(V single) { return so::splat<T, N>(so::lane(single, 0)); }

// Combines any number of vectors of N lanes, into N or into one. A sum is kept in three tiers, so that its error does
// not grow with its length.
template <class Op, class T, int N, int Kept = N> struct Total {
    using V = Vec<T, Kept>;
    V identity, recent, earlier, earliest;
    unsigned count;

    SO_INLINE void start(T neutral) {
        identity = recent = earlier = earliest = so::splat<T, Kept>(neutral);
        count = 0;
    }
    SO_INLINE void include(Vec<T, N> value, Full) {
        if constexpr (Kept == N) recent = Op::apply(recent, value);
        else recent = Op::apply(recent, so::fold_lanes<Op>(value));
        if constexpr (is_sum<Op>) {
            if (++count % 64 != 0) return;
            earlier = so::add(earlier, recent), recent = identity;
            if (count % 4096 == 0) earliest = so::add(earliest, earlier), earlier = identity;
        }
    }
    SO_INLINE void include(Vec<T, N> value, int n) {
        const auto active = so::less(iota<int32_t, N>(0, 1), so::splat<int32_t, N>(n));
        include(so::where(active, value, spread<T, N>(identity)), Full{});
    }
    SO_INLINE V lanewise() const { return is_sum<Op> ? so::add(so::add(recent, earlier), earliest) : recent; }
    SO_INLINE Vec<T, 1> result() const { return so::fold_lanes<Op>(lanewise()); }
};

// Lane i is p[i * stride + offset], or zero for a negative offset. There are M offsets: one, or one for each lane.
template <int N, int M, class S, class Stride, class Offsets, class Count>
SO_INLINE auto take(const S* p, Stride stride, Offsets offsets, Count n) {
    S elements[N] = {};
    if constexpr (M == 1 && N > 1) {
        if (stride == 1 && so::lane(offsets, 0) >= 0) {
            const S* first = p + so::lane(offsets, 0);
            auto result = so::gather<N>(elements, 1, Full{});
            so::lanes<N>(active_lanes<N>(n), [&](auto m) { result = so::load<N>(first, m); }, first);
            return result;
        }
    }
    SO_UNROLLED(i, N) {
        const int64_t offset = so::lane(offsets, i % M);
        if (i < active_lanes<N>(n) && offset >= 0) elements[i] = p[i * stride + offset];
    }
    return so::gather<N>(elements, 1, Full{});
}

// Combines lane i into p[i * stride + offset], unless the offset is negative. `Shared` says that other threads may too.
template <class Op, bool Shared, int N, int M, class T, class Stride, class Offsets, class V, class Count>
SO_INLINE void put(T* p, Stride stride, Offsets offsets, V value, Count n) {
    if constexpr (M == 1 && N > 1) {
        if (stride == 0 && active_lanes<N>(n) == N) {
            return so::put<Op, Shared, 1, 1>(p, 0, offsets, so::fold_lanes<Op>(value), Full{});
        }
    }
    if constexpr (M == 1 && !Shared) {
        if (stride == 1 && so::lane(offsets, 0) >= 0) {
            T* first = p + so::lane(offsets, 0);
            const auto combine = [&](auto m) { so::store(first, Op::apply(so::load<N>(first, m), value), m); };
            return so::lanes<N>(active_lanes<N>(n), combine, first);
        }
    }
    SO_UNROLLED(i, N) {
        const int64_t offset = so::lane(offsets, i % M);
        if (i >= active_lanes<N>(n) || offset < 0) continue;
        T* place = p + i * stride + offset;
        const auto single = so::splat<T, 1>(so::lane(value, i));
        if constexpr (Shared) so::combine_atomically<Op>(place, single);
        else *place = so::lane(Op::apply(so::broadcast<1>(place), single), 0);
    }
}

template <int N, class V, class Count> SO_INLINE bool holds_in_all(V condition, Count n) {
    bool all = true;
    SO_UNROLLED(i, N) all &= i >= active_lanes<N>(n) || so::lane(condition, i);
    return all;
}

}  // namespace so
