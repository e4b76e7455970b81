// What a tiled scope needs besides the register tile: memory for its local arrays, and a transposing copy.
#pragma once

#include <stdlib.h>

#include "indexing.h"
#include "lanes.h"
#include "memory.h"
#include "threads.h"
#include "vector.h"

namespace so {

// Memory of the calling thread, which grows to the largest request and is kept for the next kernel. All libraries of a
// process share it, so a change to its fields needs a new name.
class Scratch {
   public:
    ~Scratch() { free(bytes_); }

    // `size` is a multiple of 64. Null if there is not enough memory.
    __attribute__((noinline)) static char* of_this_thread(int64_t size) {
        static thread_local Scratch own;
        if (size > own.size_) {
            free(own.bytes_);
            own.bytes_ = static_cast<char*>(aligned_alloc(64, size));
            own.size_ = own.bytes_ ? size : 0;
        }
        return own.bytes_;
    }

   private:
    char* bytes_ = nullptr;
    int64_t size_ = 0;
};

// The calling thread's contiguous share of so many tasks.
struct Share {
    int64_t first = 0, stop;

    explicit Share(int64_t tasks) : stop(tasks) {
#ifdef _OPENMP
        const int64_t threads = omp_get_num_threads(), mine = omp_get_thread_num();
        first = (tasks * mine + threads - 1) / threads, stop = (tasks * (mine + 1) + threads - 1) / threads;
#endif
    }
};

template <class T, class Value> SO_INLINE void fill(T* p, int64_t count, Value value) {
    constexpr int lanes = register_bytes / sizeof(T);
    for (int64_t i = 0; i < count; i += lanes) {
        so::lanes<lanes>(count - i, [&](auto n) { so::store(p + i, so::splat<T, lanes>(value), n); });
    }
}

namespace detail {

// The lanes of `a` and `b` in turn, from lane `First` of each on.
template <int First, class V, int... I>
SO_INLINE V interleaved(V a, V b, Indices<I...>) {
    return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * lane_count<V>)...);
}

// Transposes a square of vectors. Each round moves one bit of the row's number into the lane's.
template <class V, int N>
SO_INLINE void transpose_square(V (&rows)[N]) {
#pragma GCC unroll 4
    for (int round = 1; round < N; round *= 2) {
        V next[N];
#pragma GCC unroll 8
        for (int i = 0; i < N / 2; ++i) {
            next[2 * i] = interleaved<0>(rows[i], rows[i + N / 2], IndicesTo<N>{});
            next[2 * i + 1] = interleaved<N / 2>(rows[i], rows[i + N / 2], IndicesTo<N>{});
        }
#pragma GCC unroll 16
        for (int i = 0; i < N; ++i) rows[i] = next[i];
    }
}

}  // namespace detail

// to[row * to_stride + column] = from[column * from_stride + row], for floats of one computed type.
template <class T, class S>
__attribute__((noinline)) void transpose(T* to, int64_t to_stride, const S* from, int64_t from_stride, int64_t rows,
                                         int64_t columns) {
    using Compute = detail::Compute<S>;
    constexpr int N = register_bytes / sizeof(Compute);
    for (int64_t column = 0; column < columns; column += N) {
        for (int64_t row = 0; row < rows; row += N) {
            const int width = Min(N, columns - column), height = Min(N, rows - row);
            const S* source = from + column * from_stride + row;
            T* target = to + row * to_stride + column;
            const auto move = [&](auto across, auto down) SO_INLINE_LAMBDA {
                typename Vec<Compute, N>::Raw square[N];
#pragma GCC unroll 16
                for (int i = 0; i < N; ++i) {
                    square[i] = so::load<N>(source, down).raw;
                    source += i + 1 < detail::count_of<N>(across) ? from_stride : 0;
                }
                detail::transpose_square(square);
#pragma GCC unroll 16
                for (int i = 0; i < N; ++i, target += to_stride) {
                    if (i < detail::count_of<N>(down)) so::store(target, Vec<Compute, N>{square[i]}, across);
                }
            };
            if (width == N && height == N) move(Full{}, Full{});
            else move(width, height);
        }
    }
}

}  // namespace so
