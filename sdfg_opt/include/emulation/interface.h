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
// ldmatrix.sync.aligned.m8n8.x4{.trans}.shared.b16, given the 16 bytes at this thread's address.
void ldmatrix(unsigned* registers, const unsigned* row, bool transposed);
// mma.sync.aligned.m16n8k16.row.col.f32.{f16,bf16}.{f16,bf16}.f32, with the same registers as C and D.
void mma(float* d, const unsigned* a, const unsigned* b, bool is_bfloat);
void note_atomic(const void* address);

}  // namespace emulator

extern emulator::Index threadIdx, blockIdx, blockDim, gridDim;
