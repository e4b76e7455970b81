// Sums over lanes, over the threads of a block, and into memory. All but the last add in a fixed order.
#pragma once

#include "arithmetic.cuh"
#include "memory.cuh"

namespace so {
namespace detail {

[[maybe_unused]] constexpr int warp_threads = 32, block_threads = 256;

// Sums over the threads of a warp whose numbers differ only in the bits from Low up to, but without, High.
template <int Low, int High, class T, int N> SO_INLINE Lanes<T, N> warp_sum(Lanes<T, N> value) {
#pragma unroll
    for (int bit = High / 2; bit >= Low; bit /= 2) {
        Lanes<T, N> other;
        SO_UNROLLED(i, N) other.lane[i] = static_cast<T>(__shfl_xor_sync(0xffffffffu, value.lane[i], bit));
        value = add(value, other);
    }
    return value;
}

}  // namespace detail

// Zeroes the lanes from `n` on, so that a sum ignores whatever was computed there.
template <class T, int N, class Count> SO_INLINE Lanes<T, N> keep(Lanes<T, N> value, Count n) {
    SO_UNROLLED(i, N) value.lane[i] = detail::is_active(i, n) ? value.lane[i] : T(0);
    return value;
}

template <class T, int N> SO_INLINE Lanes<T, 1> sum_lanes(Lanes<T, N> value) {
    using Wrapping = detail::wrapping<T>;
    if constexpr (N == 1) return value;
    else {
        Lanes<T, N / 2> pairs;
        SO_UNROLLED(i, N / 2) pairs.lane[i] = T(Wrapping(value.lane[2 * i]) + Wrapping(value.lane[2 * i + 1]));
        return sum_lanes(pairs);
    }
}

template <class T, class Stride, int N, class Count>
SO_INLINE void atomic_add(T* address, Stride stride, Lanes<T, N> value, Count n) {
    static_assert(detail::is_float<T>, "atomic_add takes floats or doubles");
    if (stride == 0) {
        atomicAdd(address, sum_lanes(keep(value, n)).lane[0]);
    } else {
        SO_UNROLLED(i, N) {
            if (detail::is_active(i, n)) atomicAdd(address + i * stride, value.lane[i]);
        }
    }
}

// The collectives see a block as Y rows of X threads: x = threadIdx.x % X and y = threadIdx.x / X.
// All threads must make the same call, so it cannot stand in the body given to `lanes`.
// Each ends with a barrier, because the next call writes the same shared memory.

// The sum over x, valid where x == 0.
template <int X, int Y, class T> SO_INLINE Lanes<T, 1> row_sum(Lanes<T, 1> value) {
    using namespace detail;
    static_assert(X * Y == block_threads, "a block has 256 threads");
    value = warp_sum<1, (X < warp_threads ? X : warp_threads)>(value);
    if constexpr (X > warp_threads) {
        __shared__ T partial[block_threads / warp_threads];
        const unsigned warp = threadIdx.x / warp_threads;
        if (threadIdx.x % warp_threads == 0) partial[warp] = value.lane[0];
        __syncthreads();
        if (threadIdx.x % X == 0) {
            SO_UNROLLED(later, X / warp_threads - 1) value = add(value, splat<T, 1>(partial[warp + 1 + later]));
        }
        __syncthreads();
    }
    return value;
}

// The sum over y, valid where y == 0.
template <int X, int Y, class T, int N> SO_INLINE Lanes<T, N> column_sum(Lanes<T, N> value) {
    using namespace detail;
    static_assert(X * Y == block_threads, "a block has 256 threads");
    if constexpr (X < warp_threads) value = warp_sum<X, warp_threads>(value);
    if constexpr (Y > 1) {
        // A group is a row, or the rows of a warp, which are summed by now. The first keeps its sums in registers.
        constexpr int group_threads = X < warp_threads ? warp_threads : X;
        constexpr int later_groups = block_threads / group_threads - 1;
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
                value = add(value, other);
            }
        }
        __syncthreads();
    }
    return value;
}

}  // namespace so
