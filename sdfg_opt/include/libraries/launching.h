// Queues a stretch of CUDA kernels without going back to Python between them. It needs no header of CUDA's.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// runtime/cuda_stretch.py writes these. Each kernel is followed by a place for each pointer, and then by its sizes.
struct Program {
    int (*current_context)(void** context);
    int (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                  unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra);
    void* context;
    int64_t kernels;
};

struct Kernel {
    void* function;
    int64_t blocks, threads, pointers, size_bytes;
};

struct Place {
    int64_t address, offset;
};

// `call` is the stream, and then the addresses. Returns 0; or -1 if another context is current, and then does nothing;
// or the driver's status plus 65536 times the position of the kernel that it has refused.
extern "C" int64_t launch_kernels(const Program* program, const int64_t* call) {
    void* context = nullptr;
    if (program->current_context(&context) || context != program->context) return -1;
    const auto* kernel = reinterpret_cast<const Kernel*>(program + 1);
    for (int64_t position = 0; position < program->kernels; ++position) {
        // The driver copies the arguments before it returns, also into a graph.
        int64_t arguments[4096 / 8];
        const auto* place = reinterpret_cast<const Place*>(kernel + 1);
        for (int64_t i = 0; i < kernel->pointers; ++i, ++place) arguments[i] = call[1 + place->address] + place->offset;
        memcpy(arguments + kernel->pointers, place, kernel->size_bytes);
        size_t bytes = 8 * kernel->pointers + kernel->size_bytes;
        // CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END.
        void* extra[] = {reinterpret_cast<void*>(1), arguments, reinterpret_cast<void*>(2), &bytes, nullptr};
        const int status = program->launch(kernel->function, kernel->blocks, 1, 1, kernel->threads, 1, 1, 0,
                                           reinterpret_cast<void*>(call[0]), nullptr, bytes ? extra : nullptr);
        if (status) return 65536 * position + status;
        kernel = reinterpret_cast<const Kernel*>(reinterpret_cast<const int64_t*>(place) + (kernel->size_bytes + 7) / 8);
    }
    return 0;
}
