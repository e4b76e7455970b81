// The number of threads that a kernel's parallel loops use.
#pragma once

#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace so {

// Keeps LLVM's OpenMP threads from spinning after the parallel loops in this scope. Clang's code runs on them, in a
// second pool beside PyTorch's, from which they would take the cores for 200 ms after each kernel.
class NoSpinning {
#ifdef KMP_VERSION_MAJOR
   public:
    NoSpinning() : previous_(kmp_get_blocktime()) { kmp_set_blocktime(0); }
    ~NoSpinning() { kmp_set_blocktime(previous_); }

   private:
    int previous_;
#endif
};

// Sets the calling thread's OpenMP thread count until the end of the scope. PyTorch shares that setting with us.
class Threads : NoSpinning {
   public:
#ifdef _OPENMP
    explicit Threads(int count) : previous_(omp_get_max_threads()) { omp_set_num_threads(count < 1 ? 1 : count); }
    ~Threads() { omp_set_num_threads(previous_); }
#else
    explicit Threads(int) {}
#endif
    Threads(const Threads&) = delete;
    Threads& operator=(const Threads&) = delete;

#ifdef _OPENMP
   private:
    int previous_;
#endif
};

// The thread that adds to the row at this offset of a scatter's result. Neighbouring rows have the same one, and
// Fibonacci hashing spreads the blocks, since some stretches of a table are hit far more often than others.
inline int64_t owner_of(int64_t offset, int64_t threads) {
    const uint64_t hash = uint64_t(offset >> 8) * 0x9E3779B97F4A7C15ULL;
    return int64_t((hash >> 32) * uint64_t(threads) >> 32);
}

}  // namespace so
