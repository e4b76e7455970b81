// Everything that a generated kernel may call. No system header is included, so NVRTC needs no toolkit.
#pragma once

#include "arithmetic.cuh"
#include "assertions.cuh"
#include "conversions.cuh"
#include "functions.cuh"
#include "indices.cuh"
#include "memory.cuh"
#include "products.cuh"
#include "reductions.cuh"
#include "rows.cuh"
#include "transposition.cuh"
#include "types.cuh"

#include "../common/accumulation.h"
