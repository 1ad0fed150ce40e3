// The kernels for 64-bit Arm with dot products, which has 32 registers of 4 floats.
#ifdef __aarch64__

#if defined(__clang__)
#define TARGET "dotprod"
#elif defined(__ARM_FEATURE_DOTPROD)
#define TARGET "+dotprod"  // GCC would not inline the C library's functions for a lesser processor than the build's.
#else
#define TARGET "arch=armv8.2-a+dotprod"
#endif
#define LANES 4
#define TILE_ROWS 12

#include "neon.h"
// The kernels are written in terms of that header.
#include "run.h"

const struct instruction_set neon = {"neon", SIDE, TILE_ROWS, MULTIPLIES_BYTES, run};

#endif
