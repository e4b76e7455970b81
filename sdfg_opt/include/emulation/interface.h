// What a library of kernels and the host program know of each other. No system header is included, for speed.
#pragma once

namespace emulator {

struct Index {
    unsigned x, y, z;
};

// `signature` has a letter for each parameter: r and w for pointers to read and to write, 4 and 8 for sizes.
struct Kernel {
    const char* signature;
    unsigned max_threads;
    void (*call)(const char* arguments);
};

void barrier();
// Gives `value` to the warp, and returns the one that lane `source` gave.
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source);
void note_atomic(const void* address);

}  // namespace emulator

extern emulator::Index threadIdx, blockIdx, blockDim, gridDim;
