// Runs the threads of one block, switching between them at barriers and shuffles.
#pragma once

#include "interface.h"

namespace emulator {

// blockIdx, blockDim and gridDim are set by the caller.
void run_block(const Kernel& kernel, const char* arguments, bool falling);

// Reports a fault with the current block and thread, and ends the process.
[[noreturn]] void fail(const char* message);

}  // namespace emulator
