// Multiply-adds on registers alone, whose rate is the processor's peak.
#pragma once

#include "../cpu/instructions.h"
#include "../cpu/threads.h"

// Every lane of every chain starts at 1, and adds `factor` times itself `turns` times. Returns the sum of all lanes,
// which for a factor of 0 is the number of multiply-adds in a turn.
extern "C" float multiply_add(int threads, int turns, float factor) {
    constexpr int lanes = so::register_bytes / sizeof(float);
    // Enough to hide the instruction's latency, and few enough to stay in registers.
#ifdef __aarch64__
    constexpr int chains = 24;
#else
    constexpr int chains = 12;
#endif
    using V = so::detail::Raw<float, lanes>;
    const so::Threads team(threads);
    float total = 0;
#pragma omp parallel reduction(+ : total)
    {
        // The compiler would merge chains that it knows to be equal.
        const volatile float one = 1;
        const V factors = so::detail::filled<V>(factor);
        V sums[chains];
        for (V& sum : sums) sum = so::detail::filled<V>(one);
        for (int turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 24
            for (V& sum : sums) sum = so::detail::mul_add(sum, factors, sum);
        }
        for (const V& sum : sums) {
            for (int lane = 0; lane < lanes; ++lane) total += sum[lane];
        }
    }
    return total;
}
