// The part of CUDA C++ that our kernels use, for g++.
#pragma once

#include "interface.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another, and the host fills the library's static variables with NaN before each.
#define __shared__ static
#define __syncthreads emulator::barrier

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __double_as_longlong(value) __builtin_bit_cast(long long, double(value))
#define __longlong_as_double(bits) __builtin_bit_cast(double, static_cast<long long>(bits))

inline long long __mul64hi(long long a, long long b) { return static_cast<__int128>(a) * b >> 64; }

// A GPU saturates. What it makes of NaN depends on the types, so nothing may rely on the zero given here.
#define EMULATOR_TRUNCATION(name, Integer, lowest, highest)                                            \
    inline Integer name(double value) {                                                                \
        if (value != value) return 0;                                                                  \
        return value <= double(lowest) ? lowest : value >= double(highest) ? highest : Integer(value); \
    }

using EmulatorSigned = long long;
using EmulatorUnsigned = unsigned long long;
EMULATOR_TRUNCATION(__double2int_rz, int, -__INT_MAX__ - 1, __INT_MAX__)
EMULATOR_TRUNCATION(__double2ll_rz, EmulatorSigned, -__LONG_LONG_MAX__ - 1, __LONG_LONG_MAX__)
EMULATOR_TRUNCATION(__double2ull_rz, EmulatorUnsigned, 0ull, ~0ull)
#define __float2int_rz __double2int_rz
#define __float2ll_rz __double2ll_rz
#define __float2ull_rz __double2ull_rz

#define EMULATOR_LIBM(name) float name##f(float); double name(double);
#define EMULATOR_LIBM_OF_TWO(name) float name##f(float, float); double name(double, double);

extern "C" {
EMULATOR_LIBM(fabs) EMULATOR_LIBM(sqrt) EMULATOR_LIBM(floor) EMULATOR_LIBM(ceil) EMULATOR_LIBM(rint)
EMULATOR_LIBM(trunc) EMULATOR_LIBM(exp) EMULATOR_LIBM(exp2) EMULATOR_LIBM(expm1) EMULATOR_LIBM(log)
EMULATOR_LIBM(log2) EMULATOR_LIBM(log10) EMULATOR_LIBM(log1p) EMULATOR_LIBM(erf) EMULATOR_LIBM(erfc)
EMULATOR_LIBM(sin) EMULATOR_LIBM(cos) EMULATOR_LIBM(tan) EMULATOR_LIBM(asin) EMULATOR_LIBM(acos)
EMULATOR_LIBM(atan) EMULATOR_LIBM(sinh) EMULATOR_LIBM(cosh) EMULATOR_LIBM(tanh) EMULATOR_LIBM(asinh)
EMULATOR_LIBM(acosh) EMULATOR_LIBM(atanh)
EMULATOR_LIBM_OF_TWO(copysign) EMULATOR_LIBM_OF_TWO(fmod) EMULATOR_LIBM_OF_TWO(pow) EMULATOR_LIBM_OF_TWO(atan2)
float fmaf(float, float, float);
double fma(double, double, double);
}

template <class T> T atomicAdd(T* address, T value) {
    emulator::note_atomic(address);
    const T old = *address;
    *address = old + value;
    return old;
}

template <class T> T atomicCAS(T* address, T expected, T value) {
    emulator::note_atomic(address);
    const T old = *address;
    if (old == expected) *address = value;
    return old;
}

#define memcpy __builtin_memcpy
#define __trap __builtin_trap

extern "C" int dprintf(int descriptor, const char* format, ...);

inline void __assertfail(const char* message, const char* file, unsigned line, const char* function, unsigned long) {
    dprintf(2, "%s:%u: %s: Assertion `%s` failed.\n", file, line, function, message);
}

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle(mask, bits, threadIdx.x % 32 / width * width + (source & (width - 1)));
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    const unsigned lane = threadIdx.x % width;
    return __shfl_sync(mask, value, lane + distance < unsigned(width) ? lane + distance : lane, width);
}

namespace emulator {

template <class T> constexpr char letter = '?';
template <class T> constexpr char letter<T*> = 'w';
template <class T> constexpr char letter<const T*> = 'r';
template <> constexpr char letter<int> = '4';
template <> constexpr char letter<long> = '8';
template <> constexpr char letter<long long> = '8';

// Reads arguments as a GPU would: by the kernel's own parameter types, whatever the launcher meant.
template <auto Function> struct Entry;
template <class... Parameter, void (*Function)(Parameter...)> struct Entry<Function> {
    static constexpr char signature[] = {letter<Parameter>..., '\0'};

    template <class T> [[gnu::no_sanitize("address", "undefined")]] static T next(const char*& cursor) {
        cursor += -reinterpret_cast<unsigned long>(cursor) % sizeof(T) + sizeof(T);
        return *reinterpret_cast<const T*>(cursor - sizeof(T));
    }

    [[gnu::no_sanitize("address", "undefined")]] static void call(const char* cursor) {
        // Braces evaluate from left to right, which a function call does not promise.
        struct Call {
            Call(Parameter... arguments) { Function(arguments...); }
        } call{next<Parameter>(cursor)...};
    }
};

}  // namespace emulator

#define EMULATOR_EXPORT(name, max_threads)                                                      \
    extern "C" [[gnu::visibility("default")]] void emulated_##name(emulator::Kernel* kernel) {  \
        *kernel = {emulator::Entry<name>::signature, max_threads, emulator::Entry<name>::call}; \
    }
