// A failed check, as CUDA's own `assert` reports it: the driver prints the message, and the next wait raises.
#pragma once

#include "types.cuh"

// The system call behind `assert`, which only NVRTC declares unasked.
#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
#endif

namespace so {

// The trap tells the compiler that no register must outlive the call.
SO_INLINE void stop(const char* message, const char* kernel) {
    __assertfail(message, "sdfg-opt", 0, kernel, sizeof(char));
    __trap();
}

}  // namespace so
