// The arithmetic that the math functions share: polynomials, and sums and products in twice the precision.
#pragma once

#include "coefficients.h"
#include "instructions.h"

namespace so::detail {

template <class Table, class V>
constexpr auto& entries() {
    if constexpr (is_single<V>) {
        return Table::for_float;
    } else {
        return Table::for_double;
    }
}

template <class Table, class V>
constexpr int entry_count = sizeof(entries<Table, V>()) / sizeof(Lane<V>);
template <class Table, class V, int Index>
constexpr Lane<V> entry = entries<Table, V>()[Index];

// Horner's rule on the coefficients First, First + Step, ...
template <class Table, int First, int Step, class V>
SO_INLINE V horner(V x) {
    if constexpr (First + Step >= entry_count<Table, V>) {
        return filled<V>(entry<Table, V, First>);
    } else {
        return mul_add(horner<Table, First + Step, Step>(x), x, entry<Table, V, First>);
    }
}

// A long polynomial runs as two chains, for half the latency. The lowest terms, which decide the error, stay in one.
template <class Table, class V>
SO_INLINE V polynomial(V x) {
    if constexpr (entry_count<Table, V> < 10) {
        return horner<Table, 0, 1>(x);
    } else {
        const V square = x * x;
        const V upper = mul_add(horner<Table, 3, 2>(square), x, horner<Table, 2, 2>(square));
        return mul_add(mul_add(upper, x, entry<Table, V, 1>), x, entry<Table, V, 0>);
    }
}

// x - n c, for a constant c that is stored as a sum of parts.
template <class Table, int Part = 0, class V>
SO_INLINE V minus_multiple(V x, V n) {
    if constexpr (Part == entry_count<Table, V>) {
        return x;
    } else {
        return minus_multiple<Table, Part + 1>(mul_add(n, -entry<Table, V, Part>, x), n);
    }
}

// The unevaluated sum high + low.
template <class V>
struct Extended {
    V high, low;
};

// Exact if `large` is zero or at least as large as `small`.
template <class V>
SO_INLINE Extended<V> extended_sum(V large, V small) {
    const V sum = large + small;
    return {sum, (large - sum) + small};
}

template <class V>
SO_INLINE Extended<V> extended_product(V a, V b) {
    const V product = a * b;
    if constexpr (has_fma) {
        return {product, mul_add(a, b, -product)};
    } else {
        // Numbers of half the precision multiply exactly.
        constexpr int dropped = fraction_bits<V> / 2 + 1;
        const V a_high = V(Bits<V>(a) >> dropped << dropped), a_low = a - a_high;
        const V b_high = V(Bits<V>(b) >> dropped << dropped), b_low = b - b_high;
        return {product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low};
    }
}

}  // namespace so::detail
