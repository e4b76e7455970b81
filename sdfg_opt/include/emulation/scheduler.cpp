#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "matrix_instructions.h"

emulator::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned warp_threads = 32;
constexpr size_t stack_bytes = 1 << 20, guard_bytes = 1 << 16;

// The buffer of __builtin_setjmp. Unlike swapcontext, jumping makes no system call.
using Registers = void* [5];

// A thread borrows a fiber until it ends, so a kernel that never waits runs wholly on one.
struct Fiber {
    Registers registers;
    const void* first_frame;
};

enum class State { ready, at_shuffle, at_barrier, ended };

struct Thread {
    State state = State::ready;
    Fiber* fiber = nullptr;
    uintptr_t place = 0;
    unsigned source = 0;
    unsigned long long given = 0, received = 0;
    WarpInstruction instruction = nullptr;
    void* operands = nullptr;
};

Registers scheduler;
std::vector<Fiber*> idle_fibers;
std::vector<Thread> threads;
const Kernel* running_kernel;
const char* running_arguments;

// GCC requires that a jump and its target are in different functions.
[[gnu::noipa]] void jump(Registers to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_stacks(Registers from, Registers to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void serve_threads() {
    Fiber fiber{{}, __builtin_frame_address(0)};
    while (true) {
        idle_fibers.push_back(&fiber);
        switch_stacks(fiber.registers, scheduler);
        running_kernel->call(running_arguments);
        threads[threadIdx.x].state = State::ended;
    }
}

[[gnu::noipa]] void enter(const ucontext_t* context) { setcontext(context); }

[[gnu::noipa]] void add_fiber() {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* stack = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, guard_bytes, PROT_NONE)) fail("no memory for a thread's stack");
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, stack_bytes};
    context.uc_link = nullptr;
    makecontext(&context, serve_threads, 0);
    if (!__builtin_setjmp(scheduler)) enter(&context);
}

void resume(unsigned number) {
    Thread& thread = threads[number];
    threadIdx.x = number;
    if (!thread.fiber) {
        if (idle_fibers.empty()) add_fiber();
        thread.fiber = idle_fibers.back();
        idle_fibers.pop_back();
    }
    switch_stacks(scheduler, thread.fiber->registers);
}

// A GPU's compiler inlines every call, so two threads wait at one instruction only if their whole call chains agree.
[[gnu::noipa]] void wait(State state) {
    struct Frame {
        const Frame* caller;
        uintptr_t return_address;
    };
    Thread& thread = threads[threadIdx.x];
    thread.state = state;
    thread.place = 0;
    auto frame = static_cast<const Frame*>(__builtin_frame_address(0));
    for (; frame != thread.fiber->first_frame; frame = frame->caller) {
        thread.place = thread.place * 1000003 + frame->return_address;
    }
    switch_stacks(thread.fiber->registers, scheduler);
}

// Whether threads wait in `state`. If one does, all must, and at the same place.
bool all_wait(unsigned begin, unsigned end, State state, const char* fault) {
    const auto last = threads.begin() + end;
    const auto waiting = std::find_if(threads.begin() + begin, last, [&](auto& one) { return one.state == state; });
    if (waiting == last) return false;
    for (unsigned number = begin; number < end; ++number) {
        threadIdx.x = number;
        if (threads[number].state != state || threads[number].place != waiting->place) fail(fault);
    }
    return true;
}

// A warp runs all the way to a barrier before the next starts: the order that best exposes a missing one.
void run_warp(unsigned begin, unsigned end, bool falling) {
    while (true) {
        for (unsigned step = 0; step < end - begin; ++step) resume(falling ? end - 1 - step : begin + step);
        if (!all_wait(begin, end, State::at_shuffle, "divergent shuffle: its warp waits elsewhere")) return;
        if (end - begin < warp_threads) fail("a shuffle's mask names threads that the block does not have");
        void* operands[warp_threads];
        for (unsigned number = begin; number < end; ++number) {
            threads[number].received = threads[begin + threads[number].source].given;
            operands[number - begin] = threads[number].operands;
        }
        if (threads[begin].instruction) threads[begin].instruction(operands);
    }
}

}  // namespace

void barrier() { wait(State::at_barrier); }

unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source) {
    if (mask != 0xffffffffu) fail("only shuffles of a whole warp are emulated");
    Thread& thread = threads[threadIdx.x];
    thread.given = value;
    thread.source = source % warp_threads;
    wait(State::at_shuffle);
    return thread.received;
}

void as_a_warp(WarpInstruction instruction, void* operands) {
    Thread& thread = threads[threadIdx.x];
    thread.instruction = instruction, thread.operands = operands;
    wait(State::at_shuffle);
    thread.instruction = nullptr;
}

void run_block(const Kernel& kernel, const char* arguments, bool falling) {
    running_kernel = &kernel;
    running_arguments = arguments;
    threads.assign(blockDim.x, Thread{});
    const unsigned warps = (blockDim.x + warp_threads - 1) / warp_threads;
    do {
        for (unsigned step = 0; step < warps; ++step) {
            const unsigned begin = (falling ? warps - 1 - step : step) * warp_threads;
            run_warp(begin, std::min(begin + warp_threads, blockDim.x), falling);
        }
    } while (all_wait(0, blockDim.x, State::at_barrier, "divergent barrier: its block waits elsewhere"));
}

}  // namespace emulator
