// The product of a fragment with a panel in shared memory: on tensor cores for halves from sm_80 on, and else plain.
#pragma once

#include "fragments.cuh"

// SO_PLAIN_TILE is defined for a device that has failed the check in tile_check.cuh.
#if !defined(SO_PLAIN_TILE) && (SO_ARCH >= 800 || defined(EMULATOR_EXPORT))
#define SO_TENSOR_CORES 1
#else
#define SO_TENSOR_CORES 0
#endif

namespace so {
namespace detail {

[[maybe_unused]] constexpr int tile_threads = 128;

#if SO_TENSOR_CORES
// Four matrices of 8 by 8 halves. Thread 8 * m + r gives the address of row r of matrix m.
template <bool Transposed> SO_INLINE void load_matrices(uint32_t (&matrix)[4], const void* row) {
#if SO_ARCH
    const uint32_t address = uint32_t(__cvta_generic_to_shared(row));
    if constexpr (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(matrix[0]), "=r"(matrix[1]), "=r"(matrix[2]), "=r"(matrix[3]) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(matrix[0]), "=r"(matrix[1]), "=r"(matrix[2]), "=r"(matrix[3]) : "r"(address) : "memory");
    }
#else
    emulator::ldmatrix(matrix, read_words<16>(row).word, Transposed);
#endif
}

#define SO_MMA(type)                                                                                    \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                         \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
                 : "+f"(d[0].lane[0]), "+f"(d[0].lane[1]), "+f"(d[1].lane[0]), "+f"(d[1].lane[1])       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d (16 by 8) += a (16 by 16) times b (16 by 8).
template <class S> SO_INLINE void mma(Lanes<float, 2> (&d)[2], const uint32_t* a, const uint32_t* b) {
#if SO_ARCH
    if constexpr (is_same<S, half>) SO_MMA("f16");
    else SO_MMA("bf16");
#else
    emulator::mma(reinterpret_cast<float*>(d), a, b, is_same<S, bfloat>);
#endif
}

template <bool DepthInner, int Pitch, int Width, int Depth, class S>
SO_INLINE void on_tensor_cores(Fragment<float, Width>& sums, const Fragment<S, Depth>& left, const S* panel) {
    // The four matrices are the two halves of the depth, for each of two groups of eight columns.
    const int lane = int(threadIdx.x % 32), row = lane % 8, deep = lane / 8 % 2 * 8, wide = lane / 16 * 8;
    panel += DepthInner ? (wide + row) * Pitch + deep : (deep + row) * Pitch + wide;
    SO_UNROLLED(k, Depth / 16) {
        const auto &low = left.pair[2 * k], &high = left.pair[2 * k + 1];
        const uint32_t a[4] = {low[0], low[1], high[0], high[1]};
        SO_UNROLLED(n, Width / 16) {
            uint32_t b[4];
            load_matrices<!DepthInner>(b, panel + 16 * (DepthInner ? n * Pitch + k : k * Pitch + n));
            mma<S>(sums.pair[2 * n], a, b);
            mma<S>(sums.pair[2 * n + 1], a, b + 2);
        }
    }
}
#endif

// The threads of a quad take turns to hand round their elements of `left`. A tile is summed apart from the earlier
// ones, so that no sum is one long chain.
template <bool DepthInner, int Pitch, int Width, int Depth, class L, class S>
SO_INLINE void by_multiply_adds(Fragment<float, Width>& sums, const Fragment<L, Depth>& left, const S* panel) {
    constexpr int piece = Width % 32 ? 16 : 32;
    SO_UNROLLED(first, Width / piece) {
        float part[piece / 8][2][2] = {};
#pragma unroll 1
        for (int owner = 0; owner < 4; ++owner) {
            SO_UNROLLED(j, Depth / 8) SO_UNROLLED(at, 2) {
                const int k = 8 * j + 2 * owner + at;
                const float upper = __shfl_sync(0xffffffffu, left.get(j, 0).lane[at], owner, 4);
                const float lower = __shfl_sync(0xffffffffu, left.get(j, 1).lane[at], owner, 4);
                SO_UNROLLED(group, piece / 8) SO_UNROLLED(i, 2) {
                    const int n = first * piece + tile_column(group) + i;
                    const float right = widen(panel[DepthInner ? n * Pitch + k : k * Pitch + n]);
                    part[group][0][i] = ::fmaf(upper, right, part[group][0][i]);
                    part[group][1][i] = ::fmaf(lower, right, part[group][1][i]);
                }
            }
        }
        SO_UNROLLED(group, piece / 8) SO_UNROLLED(h, 2) SO_UNROLLED(i, 2) {
            sums.pair[first * piece / 8 + group][h].lane[i] += part[group][h][i];
        }
    }
}

// The fragment with zeros from column `count` on.
template <class S, int Columns> SO_INLINE Fragment<S, Columns> first_columns(Fragment<S, Columns> tile, int count) {
    if (count >= Columns) return tile;
    SO_UNROLLED(j, Columns / 8) SO_UNROLLED(h, 2) {
        const int left = count - tile_column(j);
        if constexpr (is_short_float<S>) tile.pair[j][h] &= left > 1 ? 0xffffffffu : left > 0 ? 0xffffu : 0u;
        else SO_UNROLLED(i, 2) tile.pair[j][h].lane[i] = i < left ? tile.pair[j][h].lane[i] : 0;
    }
    return tile;
}

}  // namespace detail

// The distance between a panel's rows. An odd multiple of 16 bytes spreads eight rows over all banks.
template <class S, int Inner> constexpr int panel_pitch = Inner + 16 / int(sizeof(S));

// Starts to copy a matrix with contiguous rows into a panel, which is zero beyond `outer` by `inner`. Returns false, and
// does nothing, unless the rows are whole and aligned vectors.
template <int Outer, int Inner, class S, class Stride>
SO_INLINE bool copy_panel(S* panel, const S* source, Stride stride, int outer, int inner) {
    constexpr int lanes = 16 / sizeof(S), across = Inner / lanes, threads = detail::tile_threads;
    if (uint64_t(source) % 16 || stride % lanes || inner % lanes) return false;
    SO_UNROLLED(turn, (Outer * across + threads - 1) / threads) {
        const unsigned vector = turn * threads + threadIdx.x % threads;
        const int row = vector / across, column = vector % across * lanes;
        if (row >= Outer) break;
        S* const place = panel + row * panel_pitch<S, Inner> + column;
        if (row >= outer || column >= inner) {
            detail::write_words(place, detail::Words<16>{});
            continue;
        }
#if SO_ARCH && SO_TENSOR_CORES
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(place))),
                     "l"(__cvta_generic_to_global(source + row * stride + column)) : "memory");
#else
        detail::write_words(place, detail::read_words<16>(source + row * stride + column));
#endif
    }
    return true;
}

// Waits for this thread's copies. Those of the others are there after the next barrier.
SO_INLINE void await_panels() {
#if SO_ARCH && SO_TENSOR_CORES
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// sums += left times the panel, over the first `depth` columns of `left`. All threads of a warp must call it.
// The panel is Width by Depth if `DepthInner`, and else the other way round. It must be zero beyond `depth`.
template <bool DepthInner, int Width, int Depth, class L, class S>
SO_INLINE void multiply(Fragment<float, Width>& sums, const Fragment<L, Depth>& left, const S* panel, int depth) {
    constexpr int pitch = panel_pitch<S, DepthInner ? Depth : Width>;
#if SO_TENSOR_CORES
    if constexpr (detail::is_short_float<S>) {
        detail::on_tensor_cores<DepthInner, pitch>(sums, detail::first_columns(left, depth), panel);
    } else
#endif
        detail::by_multiply_adds<DepthInner, pitch>(sums, detail::first_columns(left, depth), panel);
}

}  // namespace so
