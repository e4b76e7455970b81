// Runs some blocks of one launch on buffers that each repeat one byte, and counts what their warps ask of memory.
//
//   counter LIBRARY KERNEL BLOCKS THREADS SAMPLE SECONDS INDEX_BYTES POINTERS (BYTES MISALIGNMENT FILL)... SIZE...
//
// It prints the blocks that it has run, the fields of `Counts`, and the bytes loaded through each pointer.
// The library is compiled with -fsanitize=kernel-address, so it calls the functions at the end for each access.

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "scheduler.h"

namespace {

constexpr unsigned warp_threads = 32, sector_bytes = 32, banks = 32, bank_bytes = 4, page_bytes = 4096;
// No further block starts after so many accesses, those of registers included.
constexpr uint64_t enough_accesses = 100'000'000;

struct Range {
    uintptr_t begin = 0, end = 0;
    bool holds(uintptr_t address) const { return begin <= address && address < end; }
};

struct Counts {
    uint64_t requests, threads, sectors, used, loaded, stored, wide, shared_requests, conflicts, atomics;
} counts;

// What the threads of a warp ask for when each comes to an instruction for the n-th time. Zero is no address.
struct Request {
    uintptr_t address[warp_threads];
};

struct Instruction {
    unsigned bytes;
    bool is_shared;
    unsigned visits[warp_threads];
    std::vector<Request> requests;
};

Range code, shared, global;
std::vector<uintptr_t> ends;
std::vector<uint64_t> loaded_through;
std::unordered_map<uintptr_t, Instruction> instructions;
unsigned last_thread;
uint64_t accesses;

// The distinct units of memory that some threads touch.
std::vector<uintptr_t> units(const uintptr_t* addresses, unsigned threads, unsigned bytes, unsigned unit) {
    std::vector<uintptr_t> found;
    for (const uintptr_t* at = addresses; at < addresses + threads; ++at) {
        for (uintptr_t number = *at / unit; *at && number <= (*at + bytes - 1) / unit; ++number) {
            found.push_back(number);
        }
    }
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
}

void count_global(const Request& request, unsigned bytes) {
    ++counts.requests;
    counts.threads += warp_threads - std::count(request.address, request.address + warp_threads, 0);
    counts.sectors += units(request.address, warp_threads, bytes, sector_bytes).size();
    counts.used += units(request.address, warp_threads, bytes, bytes).size() * bytes;
}

// Shared memory serves 128 bytes at once, so wide accesses go by halves or quarters of a warp.
void count_shared(const Request& request, unsigned bytes) {
    ++counts.shared_requests;
    const unsigned together = std::clamp(banks * bank_bytes / bytes, 1u, warp_threads);
    for (unsigned first = 0; first + together <= warp_threads; first += together) {
        unsigned words[banks] = {}, most = 1;
        for (uintptr_t word : units(request.address + first, together, bytes, bank_bytes)) {
            most = std::max(most, ++words[word % banks]);
        }
        counts.conflicts += most - 1;
    }
}

void finish_requests() {
    for (const auto& [place, instruction] : instructions) {
        for (const Request& request : instruction.requests) {
            (instruction.is_shared ? count_shared : count_global)(request, instruction.bytes);
        }
    }
    instructions.clear();
}

[[gnu::noipa]] void record(uintptr_t address, unsigned bytes, bool is_load) {
    // The threads of a warp take turns in rising order, each up to its next barrier or shuffle.
    if (threadIdx.x < last_thread || threadIdx.x / warp_threads != last_thread / warp_threads) finish_requests();
    last_thread = threadIdx.x;

    struct Frame {
        const Frame* caller;
        uintptr_t return_address;
    };
    auto frame = static_cast<const Frame*>(__builtin_frame_address(0))->caller;
    uintptr_t place = shared.holds(address);
    for (; code.holds(frame->return_address); frame = frame->caller) place = place * 1000003 + frame->return_address;

    Instruction& instruction = instructions[place];
    instruction.bytes = bytes, instruction.is_shared = shared.holds(address);
    const unsigned lane = threadIdx.x % warp_threads, visit = instruction.visits[lane]++;
    if (visit == instruction.requests.size()) instruction.requests.emplace_back();
    instruction.requests[visit].address[lane] = address;
    if (instruction.is_shared) return;
    (is_load ? counts.loaded : counts.stored) += bytes;
    if (bytes >= 16) counts.wide += bytes;
    if (is_load) loaded_through[std::upper_bound(ends.begin(), ends.end(), address) - ends.begin()] += bytes;
}

// Shared variables are the library's only zero-initialized data.
int find_segments(dl_phdr_info* object, size_t, void* path) {
    if (strcmp(object->dlpi_name, static_cast<const char*>(path))) return 0;
    for (auto* segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; ++segment) {
        const uintptr_t start = object->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type != PT_LOAD) continue;
        if (segment->p_flags & PF_X) code = {start, end};
        if (segment->p_memsz > segment->p_filesz) shared = {start + segment->p_filesz, end};
    }
    return 1;
}

struct Buffer {
    uint64_t bytes, misalignment, fill;
};

// Gives each pointer pages of its own, which take memory only once they are written.
std::vector<uintptr_t> map_buffers(const std::vector<Buffer>& buffers) {
    std::vector<uintptr_t> pointers;
    uintptr_t size = 0;
    for (const Buffer& buffer : buffers) {
        pointers.push_back(size + buffer.misalignment);
        ends.push_back(size += ((buffer.bytes + buffer.misalignment) / page_bytes + 1) * page_bytes);
    }
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) emulator::fail("no address space for the buffers");
    global = {uintptr_t(start), uintptr_t(start) + size};
    for (size_t at = 0; at < buffers.size(); ++at) {
        pointers[at] += global.begin, ends[at] += global.begin;
        if (buffers[at].fill) memset(reinterpret_cast<void*>(pointers[at]), buffers[at].fill, buffers[at].bytes);
    }
    loaded_through.resize(buffers.size());
    return pointers;
}

// Steps of the golden ratio spread over the grid, and fall in with none of its periods.
unsigned sampled_block(uint64_t number, uint64_t sample) {
    return sample >= gridDim.x ? number : uint64_t(uint32_t((number + 1) * 2654435769u)) * gridDim.x >> 32;
}

}  // namespace

void emulator::fail(const char* message) {
    fprintf(stderr, "%s\n", message);
    _exit(1);
}

void emulator::note_atomic(const void*) { ++counts.atomics; }

int main(int argc, char** argv) {
    void* library = dlopen(argv[1], RTLD_NOW);
    void* entry = library ? dlsym(library, argv[2]) : nullptr;
    if (!entry) emulator::fail(dlerror());
    dl_iterate_phdr(find_segments, argv[1]);
    emulator::Kernel kernel;
    reinterpret_cast<void (*)(emulator::Kernel*)>(entry)(&kernel);

    std::vector<uint64_t> numbers;
    for (int at = 3; at < argc; ++at) numbers.push_back(strtoll(argv[at], nullptr, 10));
    gridDim = {unsigned(numbers[0]), 1, 1}, blockDim = {unsigned(numbers[1]), 1, 1};
    const uint64_t sample = numbers[2], index_bytes = numbers[4], pointers = numbers[5];
    const size_t first_size = 6 + 3 * pointers;
    std::vector<Buffer> buffers;
    for (size_t at = 6; at < first_size; at += 3) buffers.push_back({numbers[at], numbers[at + 1], numbers[at + 2]});
    std::vector<uintptr_t> arguments = map_buffers(buffers);
    arguments.resize(numbers.size());
    char* size = reinterpret_cast<char*>(&arguments[pointers]);
    for (size_t at = first_size; at < numbers.size(); ++at, size += index_bytes) {
        memcpy(size, &numbers[at], index_bytes);
    }

    alarm(numbers[3]);
    uint64_t done = 0;
    for (; done < std::min<uint64_t>(sample, gridDim.x) && accesses < enough_accesses; ++done) {
        blockIdx.x = sampled_block(done, sample);
        emulator::run_block(kernel, reinterpret_cast<const char*>(arguments.data()), false);
        finish_requests();
    }
    std::vector<uint64_t> results(1 + sizeof counts / sizeof done, done);
    memcpy(&results[1], &counts, sizeof counts);
    results.insert(results.end(), loaded_through.begin(), loaded_through.end());
    for (uint64_t result : results) printf("%llu\n", static_cast<unsigned long long>(result));
}

#define COUNTER_HOOK(name, bytes, is_load)                                                   \
    extern "C" void __asan_##name##_noabort(uintptr_t address, size_t size) {                \
        ++accesses;                                                                          \
        if (global.holds(address) || shared.holds(address)) record(address, bytes, is_load); \
    }
#define COUNTER_HOOKS(suffix, bytes) COUNTER_HOOK(load##suffix, bytes, true) COUNTER_HOOK(store##suffix, bytes, false)

COUNTER_HOOKS(1, 1) COUNTER_HOOKS(2, 2) COUNTER_HOOKS(4, 4) COUNTER_HOOKS(8, 8) COUNTER_HOOKS(16, 16)
COUNTER_HOOKS(N, size)
extern "C" void __asan_handle_no_return() {}
