// Shows in a moment whether the compiler can build our kernels. `sdfg-opt info` compiles it, and so does a failed build.
#pragma once

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 12
#error "GCC 12 or later is needed"
#endif

#include <cstdint>

#include "cpu/threads.h"

extern "C" void probe(std::int64_t* values, std::int64_t count) {
#pragma omp parallel for
    for (std::int64_t at = 0; at < count; ++at) values[at] = at;
}
