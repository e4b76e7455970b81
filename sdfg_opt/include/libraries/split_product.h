// Shares a batch of matrix products among OpenMP's threads, each of which calls a single-threaded CBLAS.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "../cpu/threads.h"

namespace so::product {

using Index = std::int64_t;

// The layout of these three is mirrored by runtime/openblas.py. Strides count elements.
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

// The parts depend only on the shape and on `threads`, so the sums are the same whichever thread takes a part.
template <class T>
void multiply(Gemm<T> gemm, const Shape& shape, int threads, const T* left, const T* right, T* result) {
    Index matrices = 1;
    for (Index d = 0; d < shape.rank; ++d) matrices *= shape.batch[d].extent;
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
        gemm(row_major, not_transposed + shape.left.transposed, not_transposed + shape.right.transposed, rows, columns,
             shape.depth, 1, a, shape.left.leading, b, shape.right.leading, 0, c, shape.result_leading);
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
    Gemm<T> gemm;
    Index threads;
    const T *left, *right;
    T* result;
    void operator()(const Shape& shape) const { multiply(gemm, shape, threads, left, right, result); }
};

}  // namespace so::product

extern "C" void multiply_float32(const so::product::Call<float>* call, const so::product::Shape* shape) {
    (*call)(*shape);
}

extern "C" void multiply_float64(const so::product::Call<double>* call, const so::product::Shape* shape) {
    (*call)(*shape);
}
