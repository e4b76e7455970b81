// Multiplies small matrices as fused kernels do, for runtime/tile_check.py to compare with the known answers.
#pragma once

#include "prelude.cuh"

// `operands` is 96 by 32: the left matrix, and below it the right one. `products` gets left @ right, which is 64 by 32,
// and then left @ right.T.
template <class S> SO_INLINE void check_tile(const S* operands, float* products) {
    __shared__ uint4 memory[32 * so::panel_pitch<S, 32> * sizeof(S) / 16];
    S* const panel = reinterpret_cast<S*>(memory);
    so::copy_panel<32, 32>(panel, operands + 64 * 32, 32, 32, 32);
    so::Fragment<S, 32> left;
    SO_UNROLLED(j, 4) SO_UNROLLED(h, 2) {
        left.set(j, h, so::load<2>(operands + 32 * so::tile_row(h) + so::tile_column(j), 2));
    }
    so::await_panels();
    __syncthreads();
    so::Fragment<float, 32> sums[2];
    so::multiply<false>(sums[0], left, panel, 32);
    so::multiply<true>(sums[1], left, panel, 32);
    SO_UNROLLED(which, 2) SO_UNROLLED(j, 4) SO_UNROLLED(h, 2) {
        so::store(products + 32 * (64 * which + so::tile_row(h)) + so::tile_column(j), sums[which].get(j, h), 2);
    }
}

extern "C" __global__ void __launch_bounds__(128) tile_check(const so::half* halves, const so::bfloat* bfloats,
                                                             float* products) {
    check_tile(halves, products);
    check_tile(bfloats, products + 2 * 64 * 32);
}
