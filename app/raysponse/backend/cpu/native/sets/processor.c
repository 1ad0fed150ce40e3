// Which instruction sets this processor runs.
#include "model.h"

#if defined(__x86_64__)

extern const struct instruction_set avx2, avx512, avx512_vnni, avx512_bf16;

// Each needs all that those after it do.
static const struct instruction_set *const SETS[] = {&avx512_bf16, &avx512_vnni, &avx512, &avx2, NULL};

const struct instruction_set *const *usable_instruction_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return SETS + 4;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return SETS + 3;
    if (!__builtin_cpu_supports("avx512vnni")) return SETS + 2;
    if (!__builtin_cpu_supports("avx512bf16")) return SETS + 1;
    return SETS;
}

#elif defined(__aarch64__)

#if defined(__linux__)

#include <sys/auxv.h>

static bool has_dot_products(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

#elif defined(__APPLE__)

static bool has_dot_products(void) { return true; }  // Every Mac has them, from the M1 on.

#else

static bool has_dot_products(void) { return false; }

#endif

extern const struct instruction_set neon;

static const struct instruction_set *const SETS[] = {&neon, NULL};

const struct instruction_set *const *usable_instruction_sets(void) { return has_dot_products() ? SETS : SETS + 1; }

#endif
