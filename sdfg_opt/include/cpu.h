// Everything that a generated CPU kernel needs. docs/math.md states the accuracy of the math functions.
// A file that also uses <dace/dace.h> must include that first.
#pragma once

#include "cpu/arithmetic.h"
#include "cpu/conversion.h"
#include "cpu/error_function.h"
#include "cpu/exponential.h"
#include "cpu/hyperbolic.h"
#include "cpu/indexing.h"
#include "cpu/lanes.h"
#include "cpu/logarithm.h"
#include "cpu/memory.h"
#include "cpu/power.h"
#include "cpu/products.h"
#include "cpu/stepping.h"
#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "cpu/trigonometric.h"
#include "cpu/vector.h"

#include "common/accumulation.h"
