// Shares a batch of matrix products among OpenMP's threads, each of which calls a single-threaded CBLAS.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>

#include "../cpu/stepping.h"
#include "../cpu/threads.h"

namespace so::product {

using Index = std::int64_t;

// The layout of these three, and of `Call`, is mirrored by runtime/openblas.py. Strides count elements.
struct Matrix {
    Index transposed, leading;
    Index offset(Index row, Index column) const { return transposed ? column * leading + row : row * leading + column; }
};

struct BatchDimension {
    Index extent, left, right, result;
};

// The result is row-major.
struct Shape {
    Index rows, columns, depth;
    Matrix left, right;
    Index result_leading, rank;
    BatchDimension batch[];
};

template <class T>
using Gemm = void (*)(int order, int left_transposition, int right_transposition, int rows, int columns, int depth,
                      T alpha, const T* left, int left_leading, const T* right, int right_leading, T beta, T* result,
                      int result_leading);

constexpr int row_major = 101, not_transposed = 111;

// Cuts fall on cache lines, and on whole vectors of the library's kernels.
constexpr Index granule = 16;

// What the wheel is built for. More callers at once could exhaust its table of buffers.
constexpr Index most_threads = 64;

// The library zeroes a result before it adds to it. In slabs of this many elements, the second visit finds the cache.
constexpr Index slab = 1 << 15;

inline Index granules(Index extent) { return (extent + granule - 1) / granule; }

inline Index cut(Index extent, Index part, Index parts) {
    return std::min(extent, granules(extent) * part / parts * granule);
}

// How many of a matrix's parts lie above one another. A part multiplies its rows by its columns, and first packs both.
inline Index row_parts(const Shape& shape, Index parts) {
    auto cost = [&](Index down) {
        const Index across = parts / down;
        const Index rows = (granules(shape.rows) + down - 1) / down;
        const Index columns = (granules(shape.columns) + across - 1) / across;
        return rows * columns + rows + columns;
    };
    Index best = parts;
    for (Index down = parts - 1; down > 0; --down) {
        if (parts % down == 0 && cost(down) < cost(best)) best = down;
    }
    return best;
}

// A weight's gradient sums over a whole batch. Each thread takes a share of that, and so reads only its own operands.
template <class T>
void multiply_deep(Gemm<T> gemm, const Shape& shape, int threads, const T* left, const T* right, T* result) {
    const Index size = granules(shape.rows * shape.columns) * granule;
    const std::unique_ptr<T[]> shares(new T[threads * size]);
    Threads team(threads);
#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (Index part = 0; part < threads; ++part) {
            const Index first = cut(shape.depth, part, threads), depth = cut(shape.depth, part + 1, threads) - first;
            gemm(row_major, not_transposed + shape.left.transposed, not_transposed + shape.right.transposed, shape.rows,
                 shape.columns, depth, 1, left + shape.left.offset(0, first), shape.left.leading,
                 right + shape.right.offset(first, 0), shape.right.leading, 0, &shares[part * size], shape.columns);
        }
#pragma omp for schedule(static)
        for (Index row = 0; row < shape.rows; ++row) {
            T* sums = result + row * shape.result_leading;
            const T* share = &shares[row * shape.columns];
            std::copy(share, share + shape.columns, sums);
            for (Index part = 1; part < threads; ++part) {
#pragma omp simd
                for (Index column = 0; column < shape.columns; ++column) sums[column] += share[part * size + column];
            }
        }
    }
}

// The parts depend only on the shape and on `threads`, so the sums are the same whichever thread takes a part.
template <class T>
void multiply(Gemm<T> gemm, const Shape& shape, int threads, const T* left, const T* right, T* result) {
    Index matrices = 1;
    for (Index d = 0; d < shape.rank; ++d) matrices *= shape.batch[d].extent;
    if (matrices == 1 && threads > 1 && shape.depth >= 2 * threads * std::max({shape.rows, shape.columns, 4 * granule})) {
        return multiply_deep(gemm, shape, threads, left, right, result);
    }
    // With many matrices, one more for some threads matters less than the packing that cutting them repeats.
    const Index parts = matrices >= 8 * threads ? 1 : threads / std::gcd(matrices, Index{threads});
    const Index down = row_parts(shape, parts), across = parts / down;

    auto compute = [&](Index task) {
        const Index part = task % parts, i = part / across, j = part % across;
        const Index top = cut(shape.rows, i, down), rows = cut(shape.rows, i + 1, down) - top;
        const Index first = cut(shape.columns, j, across), columns = cut(shape.columns, j + 1, across) - first;
        if (rows == 0 || columns == 0) return;
        const T* a = left + shape.left.offset(top, 0);
        const T* b = right + shape.right.offset(0, first);
        T* c = result + top * shape.result_leading + first;
        for (Index rest = task / parts, d = shape.rank - 1; d >= 0; rest /= shape.batch[d--].extent) {
            const Index position = rest % shape.batch[d].extent;
            a += position * shape.batch[d].left;
            b += position * shape.batch[d].right;
            c += position * shape.batch[d].result;
        }
        // Each slab packs the right operand again, so that must be small.
        const Index height = columns * shape.depth <= slab ? std::max(slab / columns / 96, Index{2}) * 96 : rows;
        for (Index row = 0; row < rows; row += height) {
            gemm(row_major, not_transposed + shape.left.transposed, not_transposed + shape.right.transposed,
                 std::min(height, rows - row), columns, shape.depth, 1, a + shape.left.offset(row, 0),
                 shape.left.leading, b, shape.right.leading, 0, c + row * shape.result_leading, shape.result_leading);
        }
    };

    if (threads == 1) {
        for (Index task = 0; task < matrices; ++task) compute(task);
        return;
    }
    Threads team(threads);
#pragma omp parallel for schedule(static)
    for (Index task = 0; task < matrices * parts; ++task) compute(task);
}

template <class T>
struct Call {
    Index threads;
    const T *left, *right;
    T* result;
    Gemm<T> gemm;
    Index swapped;
    Shape shape;

    int operator()() const {
        multiply(gemm, shape, std::min(threads, most_threads), swapped ? right : left, swapped ? left : right, result);
        return 0;
    }
};

}  // namespace so::product

extern "C" int multiply_float32(const so::product::Call<float>* call) { return (*call)(); }
extern "C" int multiply_float64(const so::product::Call<double>* call) { return (*call)(); }
