// The child process: loads the library of kernels named by its argument, and serves requests until its input ends.
//
// Numbers are 64-bit words, and a text is its length and its bytes.
//   describe: 0, name                -> signature, launch bound (0 if there is no such kernel)
//   launch:   1, name, blocks, threads, argument bytes,
//             count of buffers, for each: misalignment, whether it is written, contents,
//             count of pointers, for each: its buffer, its offset there
//                                    -> 0, the contents of each written buffer
// A fault ends the process, with its report on the standard error stream.

#include <dlfcn.h>
#include <link.h>
#include <sanitizer/asan_interface.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "scheduler.h"

namespace {

constexpr int nan_byte = 0xff;  // Repeated, it is NaN in every floating-point type.
constexpr unsigned seconds_per_launch = 600;

struct Buffer {
    size_t misalignment;
    bool written;
    std::string initial, first_result;
    char* allocation;
    bool has_atomics;

    char* data() const { return allocation + misalignment; }
};

std::vector<Buffer> buffers;
char *shared_begin, *shared_end;

void read_bytes(void* destination, size_t count) {
    if (fread(destination, 1, count, stdin) != count) _exit(0);
}

uint64_t read_word() {
    uint64_t word;
    read_bytes(&word, sizeof word);
    return word;
}

std::string read_text() {
    std::string text(read_word(), '\0');
    read_bytes(text.data(), text.size());
    return text;
}

void write_word(uint64_t word) { fwrite(&word, sizeof word, 1, stdout); }

void write_text(const std::string& text) {
    write_word(text.size());
    fwrite(text.data(), 1, text.size(), stdout);
}

void print_position() { fprintf(stderr, "In block %u, thread %u:\n", blockIdx.x, threadIdx.x); }

// Shared variables are the library's only zero-initialized data, which is the end of a segment beyond its file's bytes.
int find_shared_memory(dl_phdr_info* object, size_t, void* path) {
    if (strcmp(object->dlpi_name, static_cast<const char*>(path))) return 0;
    for (auto* segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; ++segment) {
        if (segment->p_type != PT_LOAD || segment->p_memsz == segment->p_filesz) continue;
        char* start = reinterpret_cast<char*>(object->dlpi_addr + segment->p_vaddr);
        shared_begin = start + segment->p_filesz;
        shared_end = start + segment->p_memsz;
    }
    return 1;
}

// Not memset, which the sanitizer would stop at the red zones between the variables.
void poison_shared_memory() {
    for (volatile char* byte = shared_begin; byte < shared_end; ++byte) *byte = nan_byte;
}

Buffer read_buffer() {
    Buffer buffer{read_word(), read_word() != 0, read_text(), {}, nullptr, false};
    void* allocation;
    if (posix_memalign(&allocation, 16, buffer.misalignment + buffer.initial.size())) emulator::fail("out of memory");
    buffer.allocation = static_cast<char*>(allocation);
    // The sanitizer guards what lies before a buffer only in units of 8 bytes. A pattern watches the remainder.
    memset(buffer.allocation, nan_byte, buffer.misalignment);
    const bool is_empty = buffer.misalignment + buffer.initial.size() == 0;  // It was given one byte all the same.
    __asan_poison_memory_region(buffer.allocation, is_empty ? 1 : buffer.misalignment / 8 * 8);
    return buffer;
}

void run_grid(const emulator::Kernel& kernel, const std::string& arguments, bool falling) {
    for (Buffer& buffer : buffers) buffer.initial.copy(buffer.data(), buffer.initial.size());
    for (unsigned step = 0; step < gridDim.x; ++step) {
        blockIdx.x = falling ? gridDim.x - 1 - step : step;
        poison_shared_memory();
        emulator::run_block(kernel, arguments.data(), falling);
    }
}

void check_buffer(size_t number) {
    const Buffer& buffer = buffers[number];
    for (size_t byte = buffer.misalignment / 8 * 8; byte < buffer.misalignment; ++byte) {
        if (buffer.allocation[byte] == char(nan_byte)) continue;
        fprintf(stderr, "buffer-underflow: the kernel wrote just before buffer %zu\n", number);
        _exit(1);
    }
    if (buffer.has_atomics) return;
    const std::string& expected = buffer.written ? buffer.first_result : buffer.initial;
    for (size_t byte = 0; byte < expected.size(); ++byte) {
        if (expected[byte] == buffer.data()[byte]) continue;
        const char* fault =
            buffer.written ? "depends on the order of threads: is a barrier missing?" : "is read-only, but changed";
        fprintf(stderr, "Byte %zu of buffer %zu %s\n", byte, number, fault);
        _exit(1);
    }
}

void launch(const emulator::Kernel& kernel) {
    gridDim = {unsigned(read_word()), 1, 1};
    blockDim = {unsigned(read_word()), 1, 1};
    std::string arguments = read_text();
    for (size_t count = read_word(); count > 0; --count) buffers.push_back(read_buffer());
    for (size_t pointer = 0, count = read_word(); pointer < count; ++pointer) {
        const Buffer& buffer = buffers.at(read_word());
        const char* address = buffer.data() + read_word();
        memcpy(&arguments[pointer * sizeof address], &address, sizeof address);
    }

    alarm(seconds_per_launch);
    run_grid(kernel, arguments, false);
    for (Buffer& buffer : buffers) {
        if (buffer.written) buffer.first_result.assign(buffer.data(), buffer.initial.size());
    }
    run_grid(kernel, arguments, true);
    alarm(0);

    for (size_t number = 0; number < buffers.size(); ++number) check_buffer(number);
    // The word says that the launch ended well, even if it wrote nothing.
    write_word(0);
    for (Buffer& buffer : buffers) {
        if (buffer.written) write_text(buffer.first_result);
        free(buffer.allocation);
    }
    buffers.clear();
}

}  // namespace

void emulator::fail(const char* message) {
    print_position();
    fprintf(stderr, "%s\n", message);
    _exit(1);
}

void emulator::note_atomic(const void* address) {
    for (Buffer& buffer : buffers) {
        if (buffer.data() <= address && address < buffer.data() + buffer.initial.size()) buffer.has_atomics = true;
    }
}

// The sanitizers call these before they report.
extern "C" void __asan_on_error() { print_position(); }
extern "C" void __ubsan_on_report() { print_position(); }

int main(int, char** argv) {
    void* library = dlopen(argv[1], RTLD_NOW);
    if (!library) emulator::fail(dlerror());
    dl_iterate_phdr(find_shared_memory, argv[1]);
    while (true) {
        const bool is_launch = read_word();
        emulator::Kernel kernel{"", 0, nullptr};
        if (void* entry = dlsym(library, ("emulated_" + read_text()).c_str())) {
            reinterpret_cast<void (*)(emulator::Kernel*)>(entry)(&kernel);
        }
        if (is_launch) {
            launch(kernel);
        } else {
            write_text(kernel.signature);
            write_word(kernel.max_threads);
        }
        fflush(stdout);
    }
}
