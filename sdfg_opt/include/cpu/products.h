// The register tile, which is all that is written by hand of a matrix product or a convolution.
#pragma once

#include "instructions.h"
#include "memory.h"
#include "vector.h"

namespace so {

// A loop, with the distances by which it moves the left and the right operand.
struct Walk {
    int64_t count = 1, left = 0, right = 0;
};

// Up to three nested loops, innermost first.
struct Walks {
    Walk inner, middle, outer;
};

namespace detail {

#if defined(SO_AVX512) || defined(__aarch64__)
constexpr int tile_vectors = 4;
#else
constexpr int tile_vectors = 2;
#endif

// Six rows fill the registers. A narrower tile takes eight, so that no addition waits for the one before it.
constexpr int tile_rows(int vectors) { return vectors == tile_vectors ? 6 : 8; }

// Counts through nested loops.
struct Odometer {
    const Walks& walks;
    int64_t inner = 0, middle = 0, left = 0, right = 0;

    // `steps` must not pass the end of the inner loop.
    SO_INLINE void advance(int64_t steps) {
        left += steps * walks.inner.left, right += steps * walks.inner.right;
        if ((inner += steps) < walks.inner.count) return;
        left += walks.middle.left - inner * walks.inner.left, right += walks.middle.right - inner * walks.inner.right;
        inner = 0;
        if (++middle < walks.middle.count) return;
        left += walks.outer.left - middle * walks.middle.left, right += walks.outer.right - middle * walks.middle.right;
        middle = 0;
    }
};

// The operands of a product, and the part of its depth that is next.
template <class T>
struct Product {
    T* result;
    int64_t stride;
    const T *left, *right;
    const Walks& rows;
    Odometer depth;
    int64_t terms;
    bool adds;
    // With each term, a tile fetches what lies `right_lead` past the right operand. Of the left one it fetches what
    // lies `left_lead` past its first row, and moves on by `left_pace`.
    int64_t right_lead, left_lead, left_pace;
};

// Multiplies `rows` rows, each from its own address, by `Vectors` vectors of columns, of which the last has `last` lanes.
template <class T, int Rows, int Vectors, class Last>
__attribute__((noinline)) void register_tile(const Product<T>& product, T* result, const T* const* starts, const T* right,
                                             int rows, Last last, int64_t right_lead) {
    constexpr int lanes = register_bytes / sizeof(T);
    using V = Raw<T, lanes>;
    V sums[Rows][Vectors];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = V{};
    const Walk& inner = product.depth.walks.inner;
    Odometer depth = product.depth;
    for (int64_t terms = product.terms;;) {
        const int64_t rest = inner.count - depth.inner, run = terms < rest ? terms : rest;
        const T *columns = right + depth.right, *soon = starts[0] + depth.left + product.left_lead;
        int64_t k = run, at = depth.left;
        do {
            V factors[Vectors];
#pragma GCC unroll 4
            for (int vector = 0; vector < Vectors - 1; ++vector) factors[vector] = read<V>(columns + vector * lanes, Full{});
            factors[Vectors - 1] = read<V>(columns + (Vectors - 1) * lanes, last);
            if constexpr (Vectors > 1) __builtin_prefetch(columns + right_lead, 0, 2);
            __builtin_prefetch(soon, 0, 2);
#pragma GCC unroll 8
            for (int row = 0; row < Rows; ++row) {
                const V repeated = filled<V>(starts[row][at]);
#pragma GCC unroll 4
                for (int vector = 0; vector < Vectors; ++vector) {
                    sums[row][vector] = mul_add(repeated, factors[vector], sums[row][vector]);
                }
            }
            at += inner.left, columns += inner.right, soon += product.left_pace;
        } while (--k);
        if ((terms -= run) == 0) break;
        depth.advance(run);
    }
    const int64_t stride = product.stride;
    if (product.adds) {
#pragma GCC unroll 32
        for (int i = 0; i < Rows * Vectors; ++i) {
            const int row = i / Vectors, vector = i % Vectors;
            const T* p = result + (row < rows ? row : 0) * stride + vector * lanes;
            sums[row][vector] += vector < Vectors - 1 ? read<V>(p, Full{}) : read<V>(p, last);
        }
    }
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
        const int row = i / Vectors, vector = i % Vectors;
        if (row >= rows) continue;
        if (vector < Vectors - 1) write(result + row * stride + vector * lanes, sums[row][vector], Full{});
        else write(result + row * stride + vector * lanes, sums[row][vector], last);
    }
}

// Covers all rows of the columns from `first` to `stop` with tiles of one width.
template <int Vectors, class T, class Last>
__attribute__((noinline)) void cover(const Product<T>& product, int64_t first, int64_t stop, Last last) {
    constexpr int lanes = register_bytes / sizeof(T), most = tile_rows(Vectors), fewer = most * 2 / 3, fewest = most / 2;
    const Walks& rows = product.rows;
    T* result = product.result;
    Odometer row{rows};
    for (int64_t rest = rows.inner.count * rows.middle.count * rows.outer.count, turn = 0; rest > 0; ++turn) {
        // The last rows are shared between two lower tiles, if that wastes fewer.
        const int count = rest <= most ? rest : Vectors > 1 && rest <= 2 * fewer ? fewer : most;
        const T* starts[most];
        if (row.inner + most <= rows.inner.count) {
#pragma GCC unroll 8
            for (int i = 0; i < most; ++i) starts[i] = product.left + row.left + i * rows.inner.left;
            row.advance(count);
        } else {
            for (int i = 0; i < count; ++i, row.advance(1)) starts[i] = product.left + row.left;
            // The rows past the end repeat the first, and are not stored.
            for (int i = count; i < most; ++i) starts[i] = starts[0];
        }
        auto* tile = register_tile<T, most, Vectors, Last>;
        if constexpr (Vectors > 1) {
            if (count <= fewer) tile = register_tile<T, fewer, Vectors, Last>;
            if (count <= fewest) tile = register_tile<T, fewest, Vectors, Last>;
        }
        // The tiles of a column take turns in which of its cache lines they fetch.
        const int64_t lead = product.right_lead ? product.right_lead + turn % Vectors * lanes : 0;
        for (int64_t column = first; column < stop; column += Vectors * lanes) {
            tile(product, result + column, starts, product.right + column, count, last, lead);
        }
        result += count * product.stride, rest -= count;
    }
}

// So many terms are summed in a register before they join the result, which bounds the error of a long sum.
constexpr int64_t longest_run = 512;

// Plans to fetch the left operand for later tiles. A processor's own prefetcher does not follow several short rows.
template <class T> SO_INLINE void plan_fetches(Product<T>& product) {
    constexpr int64_t line = 64 / sizeof(T), far = 4096 / sizeof(T);
    const Walk &row = product.rows.inner, &term = product.depth.walks.inner;
    if (term.left != 1) {
        product.left_lead = term.left * term.count > 8 * line ? line : 0, product.left_pace = term.left;
    } else if (row.left > 0 && row.left <= 2 * term.count) {
        product.left_lead = 8 * row.left < far ? far : 8 * row.left;
        product.left_pace = (8 * row.left + term.count - 1) / term.count;
    }
}

}  // namespace detail

// result[row * stride + column] = the sum over `depth` of left[row, depth] * right[depth, column]; with `adds` it is
// added to what is there. The columns are contiguous, and all else has any strides. Each element is the same chain of
// operations wherever it lies. `streams` says that the right operand is not in the cache yet.
//
// Any number of columns works. The tiles that are compiled suit `Usual` vectors of them, plus any multiple of four if
// it is four or more, of which the last vector may be `Partial`.
template <int Usual, bool Partial, class T>
__attribute__((noinline)) void multiply(T* result, int64_t stride, const T* left, const T* right, const Walks& rows,
                                        const Walks& depth, int64_t columns, bool adds, bool streams) {
    using namespace detail;
    constexpr int lanes = register_bytes / sizeof(T), widest = tile_vectors * lanes;
    constexpr int narrower = (Usual - 1) % tile_vectors + 1;
    constexpr bool has_wide = Usual - Partial >= tile_vectors, has_narrow = narrower > 1 && (Partial || narrower < tile_vectors);
    if (columns <= 0 || rows.inner.count <= 0 || rows.middle.count <= 0 || rows.outer.count <= 0) return;
    if (depth.inner.count <= 0 || depth.middle.count <= 0 || depth.outer.count <= 0) {
        const int64_t height = adds ? 0 : rows.inner.count * rows.middle.count * rows.outer.count;
        for (int64_t row = 0; row < height; ++row) __builtin_memset(result + row * stride, 0, columns * sizeof(T));
        return;
    }
    int64_t remaining = depth.inner.count * depth.middle.count * depth.outer.count, run = remaining;
    if (run > longest_run) run = (remaining - 1) / ((remaining - 1) / longest_run + 1) + 1;
    Product<T> product{result, stride, left, right, rows, {depth}, 0, adds, streams ? run * depth.inner.right : 0, 0, 0};
    plan_fetches(product);
    while (true) {
        product.terms = remaining < run ? remaining : run;
        int64_t done = 0;
        if constexpr (has_wide) {
            if (columns >= widest) cover<tile_vectors>(product, 0, done = columns - columns % widest, Full{});
        }
        if constexpr (has_narrow) {
            if (const int64_t last = columns - done - (narrower - 1) * lanes; last >= (Partial ? 1 : lanes)) {
                if constexpr (Partial) cover<narrower>(product, done, done + 1, int(last < lanes ? last : lanes));
                else cover<narrower>(product, done, done + 1, Full{});
                done += narrower * lanes;
            }
        }
        for (; done < columns; done += lanes) cover<1>(product, done, done + 1, int(columns - done < lanes ? columns - done : lanes));
        if ((remaining -= product.terms) == 0) return;
        product.adds = true;
        for (int64_t rest = product.terms, steps; rest > 0; rest -= steps) {
            steps = depth.inner.count - product.depth.inner;
            product.depth.advance(steps = steps < rest ? steps : rest);
        }
    }
}

}  // namespace so
