// Runs a stretch of a launch plan without going back to Python between its steps.
#pragma once

#include <stdint.h>

// runtime/native.py writes the program. Returns 0, or the fault of the step that failed plus 256 times its position.
extern "C" int run_steps(const int64_t* program, const int64_t* call) {
    const int64_t threads = call[0], *addresses = call + 1, steps = *program++;
    int64_t* arguments = static_cast<int64_t*>(__builtin_alloca(*program++ * sizeof(int64_t)));
    for (int64_t position = 0; position < steps; ++position) {
        const auto function = reinterpret_cast<int (*)(const int64_t*)>(program[0]);
        const int64_t pointers = program[2], constants = program[3];
        int64_t* next = arguments;
        // A team that shrinks and grows makes OpenMP end and start threads, so it is all of them or one.
        *next++ = program[1] ? threads : 1;
        program += 4;
        for (int64_t i = 0; i < pointers; ++i, program += 2) *next++ = addresses[program[0]] + program[1];
        for (int64_t i = 0; i < constants; ++i) *next++ = *program++;
        if (const int fault = function(arguments)) return 256 * position + fault;
    }
    return 0;
}
