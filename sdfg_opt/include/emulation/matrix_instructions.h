// The warp-wide matrix instructions, after the PTX manual's formulas for fragments. They share no code with the tile.
#pragma once

#include <cmath>
#include <cstdint>

#include "scheduler.h"

namespace emulator {
namespace {

// Element `i` of a vector of registers that each hold two, the first in the low half.
uint16_t element(const unsigned* registers, int i) { return registers[i / 2] >> (i % 2 * 16); }

double decoded(uint16_t bits, bool is_bfloat) {
    const int fraction_bits = is_bfloat ? 7 : 10, highest = is_bfloat ? 255 : 31;
    const int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    const int significand = exponent ? fraction + (1 << fraction_bits) : fraction;
    const double finite = std::ldexp(significand, (exponent ? exponent : 1) - highest / 2 - fraction_bits);
    const double magnitude = exponent < highest ? finite : fraction ? NAN : INFINITY;
    return bits >> 15 ? -magnitude : magnitude;
}

struct LoadOperands {
    unsigned* registers;
    const unsigned* row;
    bool transposed;
};

// Threads 8m to 8m + 7 give the rows of matrix m. Four consecutive threads receive one row, or with .trans one column.
void load_for_warp(void* const* threads) {
    const auto of = [&](int lane) { return static_cast<LoadOperands*>(threads[lane]); };
    for (int lane = 0; lane < 32; ++lane) {
        for (int matrix = 0; matrix < 4; ++matrix) {
            uint16_t received[2];
            for (int i = 0; i < 2; ++i) {
                const int row = lane / 4, column = lane % 4 * 2 + i;
                received[i] = of(lane)->transposed ? element(of(8 * matrix + column)->row, row)
                                                   : element(of(8 * matrix + row)->row, column);
            }
            of(lane)->registers[matrix] = unsigned(received[1]) << 16 | received[0];
        }
    }
}

struct ProductOperands {
    float* d;
    const unsigned *a, *b;
    bool is_bfloat;
};

// The manual leaves the order and the rounding of the sum open. Here it is rounded once.
void multiply_for_warp(void* const* threads) {
    double a[16][16], b[16][8];
    for (int lane = 0; lane < 32; ++lane) {
        const auto& own = *static_cast<ProductOperands*>(threads[lane]);
        const int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < 8; ++i) {
            const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = decoded(element(own.a, i), own.is_bfloat);
        }
        for (int i = 0; i < 4; ++i) {
            b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = decoded(element(own.b, i), own.is_bfloat);
        }
    }
    for (int lane = 0; lane < 32; ++lane) {
        float* const d = static_cast<ProductOperands*>(threads[lane])->d;
        for (int i = 0; i < 4; ++i) {
            const int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
            double sum = d[i];
            for (int k = 0; k < 16; ++k) sum += a[row][k] * b[k][column];
            d[i] = float(sum);
        }
    }
}

}  // namespace

void ldmatrix(unsigned* registers, const unsigned* row, bool transposed) {
    LoadOperands operands{registers, row, transposed};
    as_a_warp(load_for_warp, &operands);
}

void mma(float* d, const unsigned* a, const unsigned* b, bool is_bfloat) {
    ProductOperands operands{d, a, b, is_bfloat};
    as_a_warp(multiply_for_warp, &operands);
}

}  // namespace emulator
