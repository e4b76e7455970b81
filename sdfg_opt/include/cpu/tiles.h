// What a tiled scope needs besides the register tile: memory for its local arrays, and a transposing copy.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "indexing.h"
#include "lanes.h"
#include "memory.h"
#include "threads.h"
#include "vector.h"

#include "../common/accumulation.h"

namespace so {

// Memory for one thread's local arrays. Up to a limit it is kept for the thread's next kernel, and all libraries of a
// process share it, so a change to the fields needs a new name.
class Scratch {
    struct Block {
        char* bytes = nullptr;
        int64_t size = 0;
        ~Block() { free(bytes); }
    } own_;

   public:
    // Null if there is not enough memory.
    __attribute__((noinline)) char* bytes(int64_t size) {
        static thread_local Block kept;
        Block& block = size > (4 << 20) ? own_ : kept;
        if (size > block.size) {
            free(block.bytes);
            // On small pages, a panel's lines fall unevenly on the sets of the cache, and push each other out.
            const int64_t unit = size > (128 << 10) ? 2 << 20 : 64;
            size = (size + unit - 1) / unit * unit;
            block.bytes = static_cast<char*>(aligned_alloc(unit, size));
            block.size = block.bytes ? size : 0;
#ifdef MADV_HUGEPAGE
            if (block.bytes && unit > 64) madvise(block.bytes, size, MADV_HUGEPAGE);
#endif
        }
        return block.bytes;
    }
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

    bool next(int64_t& task) { return (task = first++) < stop; }
};

// So many tasks, of which each thread takes the next when it is free. All threads share `taken`, which starts at 0.
struct Queue {
    int64_t tasks, *taken;

    Queue(int64_t tasks, int64_t* taken) : tasks(tasks), taken(taken) {}

    bool next(int64_t& task) const { return (task = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < tasks; }
};

template <class T, class Value> SO_INLINE void fill(T* p, int64_t count, Value value) {
    constexpr int lanes = register_bytes / sizeof(T);
    for (int64_t i = 0; i < count; i += lanes) {
        so::lanes<lanes>(count - i, [&](auto n) { so::store(p + i, so::splat<T, lanes>(value), n); });
    }
}

template <class T> SO_INLINE void copy(T* to, const T* from, int64_t count) {
    constexpr int lanes = register_bytes / sizeof(detail::Compute<T>);
#pragma GCC unroll 16
    for (int64_t i = 0; i < count; i += lanes) {
        so::lanes<lanes>(count - i, [&](auto n) { so::store(to + i, so::load<lanes>(from + i, n), n); });
    }
}

namespace detail {

template <class T, int N> SO_INLINE bool is_uniform(Vec<T, N> x) {
    return so::lane(so::fold_lanes<Minimum>(x), 0) == so::lane(so::fold_lanes<Maximum>(x), 0);
}

}  // namespace detail

// `take` and `put`, with one access in place of many where all lanes have the same place.
template <int N, int M, class S, class Stride, class Offsets, class Count>
SO_INLINE auto take_alike(const S* p, Stride stride, Offsets offsets, Count n) {
    if (stride == 0 && detail::is_uniform(offsets) && so::lane(offsets, 0) >= 0) {
        return so::broadcast<N>(p + so::lane(offsets, 0));
    }
    return so::take<N, M>(p, stride, offsets, n);
}

template <class Op, bool Shared, int N, int M, class T, class Stride, class Offsets, class V, class Count>
SO_INLINE void put_alike(T* p, Stride stride, Offsets offsets, V value, Count n) {
    if (N > 1 && stride == 0 && active_lanes<N>(n) == N && detail::is_uniform(offsets)) {
        const auto place = so::splat<int64_t, 1>(so::lane(offsets, 0));
        return so::put<Op, Shared, 1, 1>(p, 0, place, so::fold_lanes<Op>(value), Full{});
    }
    so::put<Op, Shared, N, M>(p, stride, offsets, value, n);
}

namespace detail {

// The lanes of `a` and `b` in turn, from lane `First` of each on.
template <int First, class V, int... I>
SO_INLINE V interleaved(V a, V b, Indices<I...>) {
    return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * lane_count<V>)...);
}

// Every other lane of `a` and then of `b`, from lane `First` on.
template <int First, class V, int... I>
SO_INLINE V alternate(V a, V b, Indices<I...>) {
    return __builtin_shufflevector(a, b, (First + 2 * I)...);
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

// Lane i combines the lanes of row i. That takes a third of the instructions of folding each row by itself.
template <class Op, class T, int N> SO_INLINE Vec<T, N> fold_rows(Vec<T, N> (&rows)[N]) {
#pragma GCC unroll 6
    for (int count = N / 2; count > 0; count /= 2) {
#pragma GCC unroll 32
        for (int i = 0; i < count; ++i) {
            const auto a = rows[2 * i].raw, b = rows[2 * i + 1].raw;
            const Vec<T, N> even{detail::alternate<0>(a, b, detail::IndicesTo<N>{})};
            rows[i] = Op::apply(even, Vec<T, N>{detail::alternate<1>(a, b, detail::IndicesTo<N>{})});
        }
    }
    return rows[0];
}

// Starts to bring so many elements into the cache. They need not exist.
template <class T> SO_INLINE void fetch(const T* first, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
}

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
