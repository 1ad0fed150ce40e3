// The kernels for AVX-512, which has 32 registers of 16 floats.
#ifdef __x86_64__

#define TARGET "avx512f,avx512bw,fma,f16c"
#define LANES 16
#define TILE_ROWS 12
#define INTRINSIC(name) _mm512_##name

#include "x86.h"
// The kernels are written in terms of that header.
#include "run.h"

const struct instruction_set avx512 = {"avx512", SIDE, TILE_ROWS, MULTIPLIES_BYTES, run};

#endif
