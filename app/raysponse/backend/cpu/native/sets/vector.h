// Vectors of LANES floats. The kernels are compiled once for each instruction set, whose header adds the arithmetic.
#pragma once

#include <math.h>
#include <string.h>

#include "model.h"

#define KERNEL static __attribute__((target(TARGET)))
#define INLINE KERNEL inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 24")
#define ROLLED _Pragma("GCC unroll 1")
#if LANES <= 8
#define UNROLLED_IF_NARROW UNROLLED
#else
#define UNROLLED_IF_NARROW ROLLED
#endif
#define ALIGNED _Alignas(64)

#define SIDE (2 * LANES)
#define BRICK (SIDE * SIDE)
#define TILE (TILE_ROWS * SIDE)

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }

INLINE vector to_floats(integers x) { return __builtin_convertvector(x, vector); }

// With few registers, the compiler would load a value again for each use.
INLINE integers in_register(integers x) {
#if LANES == 8
    __asm__("" : "+x"(x));
#endif
    return x;
}

INLINE float widen(bfloat16 x) {
    uint32_t wide = (uint32_t)x << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

INLINE float *row_of(struct columns columns, int row) { return columns.values + (size_t)row * columns.stride; }

// What an item of an operation's work is given.
struct task {
    struct model *model;
    const void *arguments;
};

INLINE void run_items(struct model *model, const void *arguments, work_function *work, int count) {
    pool_run(model->pool, work, &(struct task){model, arguments}, count);
}
