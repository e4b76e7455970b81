// The number of threads that a kernel's parallel loops use.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

namespace so {

// Sets the calling thread's OpenMP thread count until the end of the scope. PyTorch shares that setting with us.
class Threads {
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

}  // namespace so
