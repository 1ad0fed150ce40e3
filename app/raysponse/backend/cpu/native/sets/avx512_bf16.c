// The kernels for AVX-512 with the instruction that multiplies pairs of bfloat16.
#ifdef __x86_64__

#define TARGET "avx512f,avx512bw,avx512vnni,avx512bf16,fma,f16c"
#define LANES 16
#define TILE_ROWS 12
#define INTRINSIC(name) _mm512_##name
#define HAS_VNNI
#define MULTIPLIES_BFLOAT16

#include "x86.h"
// The kernels are written in terms of that header.
#include "run.h"

const struct instruction_set avx512_bf16 = {"avx512_bf16", SIDE, TILE_ROWS, MULTIPLIES_BYTES, run};

#endif
