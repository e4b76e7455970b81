// The main program around the kernels under test. It serves calls from standard input until that closes.
//
// A call is four int64 values (kernel, element count, stride, number of buffers) and then each buffer's size and bytes.
// The answer is the bytes of all the buffers after the kernel has run.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

using Kernel = void (*)(char** buffers, int64_t count, int64_t stride);

// Memory that ends at an unreadable page, so that an access past the end kills the process.
class GuardedBuffer {
   public:
    char* allocate(int64_t size) {
        const int64_t page = sysconf(_SC_PAGESIZE), usable = (size + page - 1) / page * page;
        mapped_ = usable + page;
        start_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        if (start_ == MAP_FAILED || mprotect(start_ + usable, page, PROT_NONE) != 0) abort();
        return start_ + usable - size;
    }
    ~GuardedBuffer() {
        if (start_) munmap(start_, mapped_);
    }

   private:
    char* start_ = nullptr;
    int64_t mapped_ = 0;
};

inline void receive(void* destination, size_t size) {
    if (fread(destination, 1, size, stdin) != size) exit(0);
}

inline int serve(const Kernel* kernels) {
    constexpr int most_buffers = 32;
    for (;;) {
        struct {
            int64_t kernel, count, stride, buffer_count;
        } call;
        receive(&call, sizeof call);
        if (call.buffer_count > most_buffers) abort();
        GuardedBuffer memory[most_buffers];
        char* buffers[most_buffers];
        int64_t sizes[most_buffers];
        for (int i = 0; i < call.buffer_count; ++i) {
            receive(&sizes[i], sizeof sizes[i]);
            buffers[i] = memory[i].allocate(sizes[i]);
            receive(buffers[i], sizes[i]);
        }
        kernels[call.kernel](buffers, call.count, call.stride);
        for (int i = 0; i < call.buffer_count; ++i) fwrite(buffers[i], 1, sizes[i], stdout);
        fflush(stdout);
    }
}
