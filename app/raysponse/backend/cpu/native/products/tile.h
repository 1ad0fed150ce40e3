// Products in floats: up to TILE_ROWS rows times a panel, summed in registers.
//
// Each sum runs over its inputs in order, however many rows there are, so a row's result depends on no other row.
#pragma once

#include "vector.h"

INLINE void add_input(int rows, vector sums[][2], const float *inputs, vector left, vector right) {
    UNROLLED for (int row = 0; row < rows; row++) {
        vector input = broadcast(inputs[row * SIDE]);
        sums[row][0] = multiply_add(left, input, sums[row][0]);
        sums[row][1] = multiply_add(right, input, sums[row][1]);
    }
}

// An operand is what multiplies a brick of bfloat16.
#ifdef MULTIPLIES_BFLOAT16

typedef bfloat16 operand;

INLINE operand *operand_tiles(const struct operands *operands) { return operands->tiles; }
INLINE void store_operands(operand *to, vector x) { store_bfloat16(to, x); }

INLINE void add_pair(int rows, vector sums[][2], const operand *inputs, const bfloat16 *weights) {
    __m512bh left = (__m512bh)load(weights), right = (__m512bh)load(weights + SIDE);
    UNROLLED for (int row = 0; row < rows; row++) {
        __m512bh pair = (__m512bh)broadcast_bytes(inputs + row * SIDE);
        sums[row][0] = _mm512_dpbf16_ps(sums[row][0], left, pair);
        sums[row][1] = _mm512_dpbf16_ps(sums[row][1], right, pair);
    }
}

#else

typedef float operand;

INLINE operand *operand_tiles(const struct operands *operands) { return operands->floats; }
INLINE void store_operands(operand *to, vector x) { store(to, x); }

INLINE void add_pair(int rows, vector sums[][2], const operand *inputs, const bfloat16 *weights) {
    add_input(rows, sums, inputs, (vector)((bits)load(weights) << 16), (vector)((bits)load(weights + SIDE) << 16));
    add_input(rows, sums, inputs + 1, (vector)((bits)load(weights) & 0xffff0000),
              (vector)((bits)load(weights + SIDE) & 0xffff0000));
}

#endif

// A product's input is kept as [row / TILE_ROWS][column / SIDE] tiles, so that it is read in order.
INLINE size_t tiled(int columns, int row, int column) {
    size_t tile = (size_t)(row / TILE_ROWS) * (columns / SIDE) + column / SIDE;
    return tile * TILE + row % TILE_ROWS * SIDE + column % SIDE;
}

// Memory to fetch during a product, a step at a time.
struct prefetch {
    const char *next;
    size_t step;
};

INLINE void prefetch_lines(const void *first, size_t bytes) {
    for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)first + line, 0, 2);
}

#define PAIR_BYTES (2 * SIDE * sizeof(bfloat16))  // The step that keeps pace with a brick's product.

INLINE void add_brick(int rows, vector sums[][2], const operand *tile, const bfloat16 *brick, struct prefetch *ahead) {
    ROLLED for (int input = 0; input < SIDE; input += 2) {
        prefetch_lines(ahead->next, PAIR_BYTES);
        ahead->next += ahead->step;
        add_pair(rows, sums, tile + input, brick + input * SIDE);
    }
}

// `from` is [rows][SIDE], or NULL for zeros.
INLINE void load_sums(int rows, vector sums[][2], const float *from) {
    UNROLLED for (int index = 0; index < 2 * rows; index++) {
        sums[index / 2][index % 2] = from ? load(from + index * LANES) : broadcast(0);
    }
}

INLINE void store_sums(int rows, vector sums[][2], float *to) {
    UNROLLED for (int index = 0; index < 2 * rows; index++) { store(to + index * LANES, sums[index / 2][index % 2]); }
}

// Calls function(rows, ...) with `rows` as a constant, which is what lets the sums stay in registers.
#define WITH_CONSTANT_ROWS(function, rows, ...) \
    switch (rows) {                             \
        ROWS_CASE(1, function, __VA_ARGS__)     \
        ROWS_CASE(2, function, __VA_ARGS__)     \
        ROWS_CASE(3, function, __VA_ARGS__)     \
        ROWS_CASE(4, function, __VA_ARGS__)     \
        ROWS_CASE(5, function, __VA_ARGS__)     \
        ROWS_CASE(6, function, __VA_ARGS__)     \
        ROWS_CASE(7, function, __VA_ARGS__)     \
        ROWS_CASE(8, function, __VA_ARGS__)     \
        ROWS_CASE(9, function, __VA_ARGS__)     \
        ROWS_CASE(10, function, __VA_ARGS__)    \
        ROWS_CASE(11, function, __VA_ARGS__)    \
        ROWS_CASE(12, function, __VA_ARGS__)    \
    }
#define ROWS_CASE(rows, function, ...)                      \
    case rows:                                              \
        if (rows <= TILE_ROWS) function(rows, __VA_ARGS__); \
        break;

INLINE size_t float_bytes(enum format format) { return format == FLOAT32 ? 4 : 2; }

INLINE const void *float_panel_of(const struct matrix *matrix, int output) {
    return matrix->weights + (size_t)(output - output % SIDE) * matrix->inputs * float_bytes(matrix->format);
}

INLINE vector load_floats(enum format format, const void *panel, size_t index) {
    return format == FLOAT32 ? load((const float *)panel + index) : load_float16((const float16 *)panel + index);
}

// All the weights of one output.
INLINE void unpack_float_output(const struct matrix *matrix, int output, float *weights) {
    const void *panel = float_panel_of(matrix, output);
    int column = output % SIDE;
    for (int input = 0; input < matrix->inputs; input++) {
        if (matrix->format == BFLOAT16)
            weights[input] = widen(((const bfloat16 *)panel)[(input / 2 * SIDE + column) * 2 + input % 2]);
        else
            weights[input] = load_floats(matrix->format, panel, input * SIDE + column / LANES * LANES)[column % LANES];
    }
}

INLINE void multiply_bfloat16_rows(int rows, const operand *tiles, const bfloat16 *panel, int bricks,
                                   struct prefetch ahead, float *result) {
    vector sums[TILE_ROWS][2];
    load_sums(rows, sums, NULL);
    for (int index = 0; index < bricks; index++)
        add_brick(rows, sums, tiles + index * TILE, panel + index * BRICK, &ahead);
    store_sums(rows, sums, result);
}

KERNEL __attribute__((noinline)) void multiply_bfloat16(int rows, const operand *tiles, const bfloat16 *panel,
                                                        int bricks, struct prefetch ahead, float *result) {
    WITH_CONSTANT_ROWS(multiply_bfloat16_rows, rows, tiles, panel, bricks, ahead, result)
}

INLINE void multiply_float_rows(int rows, enum format format, const float *tiles, const void *panel, int bricks,
                                struct prefetch ahead, float *result) {
    vector sums[TILE_ROWS][2];
    load_sums(rows, sums, NULL);
    for (size_t index = 0; bricks > 0; bricks--, tiles += TILE) {
        ROLLED for (int input = 0; input < SIDE; input += 2, index += 2 * SIDE) {
            prefetch_lines(ahead.next, 2 * SIDE * float_bytes(format));
            ahead.next += ahead.step;
            UNROLLED for (int half = 0; half < 2; half++) {
                vector left = load_floats(format, panel, index + half * SIDE);
                vector right = load_floats(format, panel, index + half * SIDE + LANES);
                add_input(rows, sums, tiles + input + half, left, right);
            }
        }
    }
    store_sums(rows, sums, result);
}

KERNEL __attribute__((noinline)) void multiply_floats(int rows, enum format format, const float *tiles,
                                                      const void *panel, int bricks, struct prefetch ahead,
                                                      float *result) {
    if (format == FLOAT32) {
        WITH_CONSTANT_ROWS(multiply_float_rows, rows, FLOAT32, tiles, panel, bricks, ahead, result)
    } else {
        WITH_CONSTANT_ROWS(multiply_float_rows, rows, FLOAT16, tiles, panel, bricks, ahead, result)
    }
}
