// A square of shared memory, through which a block turns an operand that is contiguous along the other axis.
#pragma once

#include "types.cuh"

namespace so {

// With rows of odd length, a warp that covers 32 / N vectors in each of N rows meets every bank once, either way.
template <class S, int Side> struct Square {
    compute_t<S> element[Side][Side + 1];

    template <int N> SO_INLINE void put_row(int row, int column, Lanes<compute_t<S>, N> value) {
        SO_UNROLLED(i, N) element[row][column + i] = value.lane[i];
    }
    template <int N> SO_INLINE Vec<S, N> column_from(int row, int column) const {
        Vec<S, N> value;
        SO_UNROLLED(i, N) value.lane[i] = element[row + i][column];
        return value;
    }
};

}  // namespace so
