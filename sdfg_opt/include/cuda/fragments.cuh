// Tiles of 64 rows in the registers of four warps, laid out as the accumulator of `mma.sync.m16n8k16` is.
//
// A warp has 16 rows. Four neighbouring threads, a quad, share the rows g and g + 8, and of each eight columns a thread
// has one pair. Two such groups of eight also lie as the instruction's left operand does, so a result can be multiplied
// again without leaving its registers.
#pragma once

#include "functions.cuh"
#include "reductions.cuh"

namespace so {

// The thread's row `h`, of two, and the first column of its pair `j`.
SO_INLINE int tile_row(int h) { return int(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * h; }
SO_INLINE int tile_column(int j) { return int(threadIdx.x % 4 * 2) + 8 * j; }

// A thread's part of a tile. A pair of halves takes one register.
template <class S, int Columns> struct Fragment {
    static_assert(Columns % 16 == 0, "the instruction takes 16 columns at once");
    detail::choose<detail::is_short_float<S>, uint32_t, Vec<S, 2>> pair[Columns / 8][2] = {};

    SO_INLINE Vec<S, 2> get(int j, int h) const {
        if constexpr (detail::is_short_float<S>) return detail::unpack<S, 2>({{pair[j][h]}});
        else return pair[j][h];
    }

    SO_INLINE void set(int j, int h, Vec<S, 2> value) {
        if constexpr (detail::is_short_float<S>) pair[j][h] = detail::pack<S, 2>(value).word[0];
        else pair[j][h] = value;
    }

    SO_INLINE void fill(compute_t<S> value) {
        SO_UNROLLED(j, Columns / 8) SO_UNROLLED(h, 2) set(j, h, splat<S, 2>(value));
    }
};

// Combines the first `count` lanes of a pair into a thread's share of its row's total.
template <class Op, class T> SO_INLINE void include_pair(Lanes<T, 1>& total, Lanes<T, 2> pair, int count) {
    total = Op::apply(total, count == 2 ? fold_lanes<Op>(pair) : splat<T, 1>(pair.lane[0]));
}

// Combines the shares of a row. All threads of a warp must call it, and a whole quad gets the same result.
template <class Op, class T> SO_INLINE Lanes<T, 1> across_quad(Lanes<T, 1> share) {
    return detail::across_warp<Op, 1, 4>(share);
}

// `round_to` with one conversion for both lanes.
template <class S> SO_INLINE Lanes<float, 2> round_pair_to(Lanes<float, 2> value) {
    return detail::unpack<S, 2>(detail::pack<S, 2>(value));
}

// The exponential of x <= 0 in two instructions, for values that come from halves. Its relative error is under
// (2 + |x|) * 2^-23, and a result that would be subnormal is zero.
template <int N> SO_INLINE Lanes<float, N> rough_exp(Lanes<float, N> x) {
    SO_UNROLLED(i, N) {
        const float power = x.lane[i] * 1.442695041f;
#if SO_ARCH
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x.lane[i]) : "f"(power));
#else
        x.lane[i] = power < -126.0f ? 0.0f : ::exp2f(power);
#endif
    }
    return x;
}

}  // namespace so
