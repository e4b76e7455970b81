// Reductions over lanes, over the threads of a block, and into memory. All but the last combine in a fixed order.
#pragma once

#include "arithmetic.cuh"
#include "memory.cuh"
#include "../common/combining.h"

namespace so {
namespace detail {

[[maybe_unused]] constexpr int warp_threads = 32;

// Combines over the threads of a warp whose numbers differ only in the bits from Low up to, but without, High.
template <class Op, int Low, int High, class T, int N> SO_INLINE Lanes<T, N> across_warp(Lanes<T, N> value) {
#pragma unroll
    for (int bit = High / 2; bit >= Low; bit /= 2) {
        Lanes<T, N> other;
        SO_UNROLLED(i, N) other.lane[i] = static_cast<T>(__shfl_xor_sync(0xffffffffu, value.lane[i], bit));
        value = Op::apply(value, other);
    }
    return value;
}

}  // namespace detail

template <class T, int N> SO_INLINE T lane(Lanes<T, N> value, int i) { return value.lane[i]; }

template <class Op, class T, int N> SO_INLINE Lanes<T, 1> fold_lanes(Lanes<T, N> value) {
    if constexpr (N == 1) return value;
    else {
        Lanes<T, N / 2> even, odd;
        SO_UNROLLED(i, N / 2) even.lane[i] = value.lane[2 * i], odd.lane[i] = value.lane[2 * i + 1];
        return fold_lanes<Op>(Op::apply(even, odd));
    }
}

template <class Op, class T> SO_INLINE void combine_atomically(T* address, Vec<T, 1> single) {
    static_assert(sizeof(T) >= 4, "atomics take 32 or 64 bits");
    using Word = detail::choose<sizeof(T) == 4, unsigned, unsigned long long>;
    if constexpr (is_sum<Op>) {
        // Integers wrap, so their sign does not matter.
        using Term = detail::choose<detail::is_float<T>, T, Word>;
        atomicAdd(reinterpret_cast<Term*>(address), Term(single.lane[0]));
    } else {
        Word* word = reinterpret_cast<Word*>(address);
        for (Word seen = *word;;) {
            T old;
            memcpy(&old, &seen, sizeof(T));
            const T combined = Op::apply(splat<T, 1>(old), single).lane[0];
            Word bits;
            memcpy(&bits, &combined, sizeof(T));
            const Word found = atomicCAS(word, seen, bits);
            if (found == seen) return;
            seen = found;
        }
    }
}

// The collectives see a block as Y rows of X threads: x = threadIdx.x % X and y = threadIdx.x / X.
// All threads must make the same call, so it cannot stand in the body given to `lanes`.
// Each ends with a barrier, because the next call writes the same shared memory.

// Combines over x. Every thread of a row gets the same result.
template <class Op, int X, int Y, class T> SO_INLINE Lanes<T, 1> across_row(Lanes<T, 1> value) {
    using namespace detail;
    static_assert(X * Y % warp_threads == 0, "a block has whole warps");
    value = across_warp<Op, 1, (X < warp_threads ? X : warp_threads)>(value);
    if constexpr (X > warp_threads) {
        __shared__ T partial[X * Y / warp_threads];
        if (threadIdx.x % warp_threads == 0) partial[threadIdx.x / warp_threads] = value.lane[0];
        __syncthreads();
        const T* mine = partial + threadIdx.x / X * (X / warp_threads);
        value = splat<T, 1>(mine[0]);
        SO_UNROLLED(later, X / warp_threads - 1) value = Op::apply(value, splat<T, 1>(mine[1 + later]));
        __syncthreads();
    }
    return value;
}

// The same for rows that are interleaved: y = threadIdx.x % Y and x = threadIdx.x / Y.
template <class Op, int X, int Y, class T> SO_INLINE Lanes<T, 1> across_interleaved_row(Lanes<T, 1> value) {
    using namespace detail;
    static_assert(X * Y % warp_threads == 0 && Y <= warp_threads, "a block has whole warps, each with all rows");
    constexpr int warps = X * Y / warp_threads;
    value = across_warp<Op, Y, warp_threads>(value);
    __shared__ T partial[warps][Y];
    if (threadIdx.x % warp_threads < Y) partial[threadIdx.x / warp_threads][threadIdx.x % Y] = value.lane[0];
    __syncthreads();
    value = splat<T, 1>(partial[0][threadIdx.x % Y]);
    SO_UNROLLED(later, warps - 1) value = Op::apply(value, splat<T, 1>(partial[1 + later][threadIdx.x % Y]));
    __syncthreads();
    return value;
}

// Combines over y. The result is valid where y == 0.
template <class Op, int X, int Y, class T, int N> SO_INLINE Lanes<T, N> across_column(Lanes<T, N> value) {
    using namespace detail;
    static_assert(X * Y % warp_threads == 0, "a block has whole warps");
    if constexpr (X < warp_threads) value = across_warp<Op, X, warp_threads>(value);
    if constexpr (Y > 1) {
        // A group is a row, or the rows of a warp, which are combined by now. The first keeps its own in registers.
        constexpr int group_threads = X < warp_threads ? warp_threads : X;
        constexpr int later_groups = X * Y / group_threads - 1;
        __shared__ T partial[later_groups][N][X];
        const unsigned group = threadIdx.x / group_threads, x = threadIdx.x % group_threads;
        if (group > 0 && x < X) {
            SO_UNROLLED(i, N) partial[group - 1][i][x] = value.lane[i];
        }
        __syncthreads();
        if (threadIdx.x < X) {
            SO_UNROLLED(later, later_groups) {
                Lanes<T, N> other;
                SO_UNROLLED(i, N) other.lane[i] = partial[later][i][x];
                value = Op::apply(value, other);
            }
        }
        __syncthreads();
    }
    return value;
}

}  // namespace so
