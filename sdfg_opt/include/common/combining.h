// The ways to combine values in a reduction, for the CPU and for CUDA. The target's own vectors come first.
#pragma once

namespace so {

struct Add {
    template <class V> static SO_INLINE V apply(V a, V b) { return so::add(a, b); }
};
struct Mul {
    template <class V> static SO_INLINE V apply(V a, V b) { return so::mul(a, b); }
};
struct Maximum {
    template <class V> static SO_INLINE V apply(V a, V b) { return so::maximum(a, b); }
};
struct Minimum {
    template <class V> static SO_INLINE V apply(V a, V b) { return so::minimum(a, b); }
};

template <class Op> constexpr bool is_sum = false;
template <> inline constexpr bool is_sum<Add> = true;

}  // namespace so
