// Runs the threads of one block, switching between them at barriers and shuffles.
#pragma once

#include "interface.h"

namespace emulator {

// blockIdx, blockDim and gridDim are set by the caller.
void run_block(const Kernel& kernel, const char* arguments, bool falling);

// Waits for the whole warp, and runs `instruction` once on the operands of its 32 threads.
using WarpInstruction = void (*)(void* const* operands);
void as_a_warp(WarpInstruction instruction, void* operands);

// Reports a fault with the current block and thread, and ends the process.
[[noreturn]] void fail(const char* message);

}  // namespace emulator
