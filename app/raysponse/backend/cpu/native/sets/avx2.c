// The kernels for AVX2 with FMA, which has 16 registers of 8 floats.
#ifdef __x86_64__

#define TARGET "avx2,fma,f16c"
#define LANES 8
#define TILE_ROWS 6
#define INTRINSIC(name) _mm256_##name

#include "x86.h"
// The kernels are written in terms of that header.
#include "run.h"

const struct instruction_set avx2 = {"avx2", SIDE, TILE_ROWS, MULTIPLIES_BYTES, run};

#endif
