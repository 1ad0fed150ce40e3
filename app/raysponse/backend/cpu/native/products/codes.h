// Products of quantized matrices, whose codes have 4 to 8 bits, with inputs that are rounded to bytes.
//
// A lane holds one output's codes for a quad of inputs, and a block is eight quads. Its codes are unpacked once into
// registers, and then meet every row. A format of b bits has b planes:
//
//   planes 0 to 3   the low nibbles are quads 0 to 3, and the high ones quads 4 to 7
//   5 bits          bit q of plane 4 is the top bit of quad q
//   6 bits          each two bits of plane 4 are the top of quads 0 to 3, and those of plane 5 of quads 4 to 7
//   8 bits          plane q is quad q
#pragma once

#include "tile.h"

#define QUADS (BLOCK / 4)
#define PLANE_BLOCK_BYTES (4 * SIDE)
#define BLOCKS_AHEAD (384 / PLANE_BLOCK_BYTES)

// BLOCK inputs of one row.
struct byte_block {
    int8_t values[BLOCK];
    float scale;
    float sum;             // Of the values, times the scale. An offset multiplies it.
    int32_t centering[2];  // For each half, the partial sum that takes 32 off every 6-bit code.
};

INLINE void to_bytes(const float *values, struct byte_block *block) {
    vector peaks = broadcast(0);
    for (int at = 0; at < BLOCK; at += LANES) peaks = maximum(peaks, (vector)((bits)load(values + at) & 0x7fffffff));
    float scale = lane_maximum(peaks) / 127 + 1e-36f;
    float inverse = 1 / scale;
    for (int at = 0; at < BLOCK; at += LANES) store_int8(block->values + at, load(values + at) * inverse);
    int sum = 0;
    for (int half = 0; half < 2; half++) {
        int pairs[2] = {0, 0};
        UNROLLED for (int at = 0; at < BLOCK / 2; at++) pairs[at / 2 % 2] += block->values[half * BLOCK / 2 + at];
        block->centering[half] = partial_sum(-32 * pairs[0], -32 * pairs[1]);
        sum += pairs[0] + pairs[1];
    }
    block->scale = scale;
    block->sum = scale * sum;
}

INLINE int bits_of(enum format format) {
    return format == CODES8 ? 8 : format == CODES6 ? 6 : format == CODES5 ? 5 : 4;
}

// The code that stands for 0, in a matrix that has no offsets.
INLINE int zero_of(enum format format) { return format == FP4 ? 12 : 1 << (bits_of(format) - 1); }

// Twice each FP4 value, which is an integer, plus 12.
static const uint8_t FP4_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Where one vector of outputs is, as it moves through a panel's blocks.
struct code_cursor {
    const char *codes;  // In the first plane.
    size_t plane_bytes;
    const float16 *scales;
    const int8_t *fine;
};

INLINE struct code_cursor code_cursor_at(const struct matrix *matrix, int output) {
    size_t panel = output / SIDE;
    size_t blocks = matrix->inputs / BLOCK;
    size_t scales = panel * divide_up(matrix->inputs, matrix->group) * (1 + matrix->has_offsets) * SIDE;
    return (struct code_cursor){matrix->weights + panel * blocks * PLANE_BLOCK_BYTES,
                                matrix->outputs / SIDE * blocks * PLANE_BLOCK_BYTES, matrix->scales + scales,
                                matrix->fine ? matrix->fine + panel * blocks * 2 * SIDE : NULL};
}

INLINE bits shifted_to_bit_4(bits x, int bit) { return bit <= 4 ? x << (4 - bit) : x >> (bit - 4); }

// `side` is 0 or 1, for the left or the right vector of the panel.
INLINE integers unpack_quad(enum format format, const struct code_cursor *at, int side, int quad) {
    const char *first = at->codes + side * sizeof(bits);
    if (format == CODES8) return (integers)load(first + quad * at->plane_bytes);
    bits codes = (bits)load(first + quad % 4 * at->plane_bytes) >> quad / 4 * 4 & 0x0f0f0f0f;
    if (format == FP4) return look_up_bytes(FP4_CODES, (integers)codes);
    if (format == CODES5) codes |= shifted_to_bit_4((bits)load(first + 4 * at->plane_bytes), quad) & 0x10101010;
    if (format == CODES6)
        codes |= shifted_to_bit_4((bits)load(first + (4 + quad / 4) * at->plane_bytes), quad % 4 * 2) & 0x30303030;
    return (integers)codes;
}

// A block's scale and offset. With 6 bits, they are the scales of its two halves instead.
INLINE void load_factors(enum format format, bool has_offsets, const struct code_cursor *at, int side,
                         vector factors[2]) {
    factors[0] = load_float16(at->scales + side * LANES);
    if (has_offsets)
        factors[1] = load_float16(at->scales + SIDE + side * LANES);
    else
        factors[1] = format == CODES6 ? factors[0] : factors[0] * (float)-zero_of(format);
    if (!at->fine) return;
    factors[0] *= load_int8_as_floats(at->fine + side * LANES);
    factors[1] *= load_int8_as_floats(at->fine + SIDE + side * LANES);
}

// Moves on to the next block. `left` counts the inputs that remain of the group.
INLINE void advance_cursor(const struct matrix *matrix, struct code_cursor *at, int *left) {
    at->codes += PLANE_BLOCK_BYTES;
    if (at->fine) at->fine += 2 * SIDE;
    *left -= BLOCK;
    if (*left) return;
    *left = matrix->group;
    at->scales += (1 + matrix->has_offsets) * SIDE;
}

// All the weights of one output, as floats.
KERNEL void unpack_coded_output(const struct matrix *matrix, int output, float *weights) {
    struct code_cursor at = code_cursor_at(matrix, output);
    int side = output % SIDE / LANES, lane = output % LANES;
    for (int first = 0, left = matrix->group; first < matrix->inputs; first += BLOCK) {
        vector factors[2];
        load_factors(matrix->format, matrix->has_offsets, &at, side, factors);
        for (int input = 0; input < BLOCK; input++) {
            int code = (uint32_t)unpack_quad(matrix->format, &at, side, input / 4)[lane] >> input % 4 * 8 & 0xff;
            if (matrix->format == CODES6)
                weights[first + input] = (code - 32) * factors[input / (BLOCK / 2)][lane];
            else
                weights[first + input] = code * factors[0][lane] + factors[1][lane];
        }
        advance_cursor(matrix, &at, &left);
    }
}

INLINE integers add_half(const integers codes[], const struct byte_block *input, int half, integers partial) {
    UNROLLED for (int quad = half * QUADS / 2; quad < (half + 1) * QUADS / 2; quad++) {
        partial = multiply_add_bytes(codes[quad], broadcast_bytes(input->values + 4 * quad), partial);
    }
    return partial;
}

// A partial sum has room for a whole block of 4-bit codes, and for half a block of any that are centered or 5-bit.
INLINE vector add_block(enum format format, const integers codes[], const vector factors[2],
                        const struct byte_block *input, vector total) {
    if (format == CODES6) {
        vector first = to_floats(complete_sums(add_half(codes, input, 0, broadcast_bytes(&input->centering[0]))));
        vector second = to_floats(complete_sums(add_half(codes, input, 1, broadcast_bytes(&input->centering[1]))));
        return multiply_add(multiply_add(first, factors[0], second * factors[1]), broadcast(input->scale), total);
    }
    integers sums = add_half(codes, input, 0, (integers){0});
    if (format == CODES4 || MULTIPLIES_BYTES)
        sums = complete_sums(add_half(codes, input, 1, sums));
    else
        sums = complete_sums(sums) + complete_sums(add_half(codes, input, 1, (integers){0}));
    total = multiply_add(factors[1], broadcast(input->sum), total);
    return multiply_add(to_floats(sums) * factors[0], broadcast(input->scale), total);
}

// `inputs` is [block][rows], and `totals` [rows][2].
INLINE void multiply_code_rows(int rows, enum format format, const struct matrix *matrix, int output,
                               const struct byte_block *inputs, vector *totals) {
    struct code_cursor at = code_cursor_at(matrix, output);
    const struct matrix own = *matrix;  // The compiler can't know that writing the totals leaves it alone.
    for (int index = 0; index < 2 * rows; index++) totals[index] = broadcast(0);
    for (int first = 0, left = own.group; first < own.inputs; first += BLOCK, inputs += rows) {
        UNROLLED for (int plane = 0; plane < bits_of(format); plane++) {
            prefetch_lines(at.codes + plane * at.plane_bytes + BLOCKS_AHEAD * PLANE_BLOCK_BYTES, PLANE_BLOCK_BYTES);
        }
        __builtin_prefetch(at.scales + 16 * SIDE, 0, 2);
        if (at.fine) __builtin_prefetch(at.fine + 24 * SIDE, 0, 2);
        UNROLLED for (int side = 0; side < 2; side++) {
            integers codes[QUADS];
            UNROLLED for (int quad = 0; quad < QUADS; quad++) codes[quad] = unpack_quad(format, &at, side, quad);
            vector factors[2];
            load_factors(format, own.has_offsets, &at, side, factors);
            for (int row = 0; row < rows; row++)
                totals[2 * row + side] = add_block(format, codes, factors, inputs + row, totals[2 * row + side]);
        }
        advance_cursor(&own, &at, &left);
    }
}

INLINE void multiply_format(int rows, enum format format, const struct matrix *matrix, int output,
                            const struct byte_block *inputs, float *result) {
    if (rows > 1) return multiply_code_rows(rows, format, matrix, output, inputs, (vector *)result);
    vector totals[2];  // These stay in registers.
    multiply_code_rows(1, format, matrix, output, inputs, totals);
    memcpy(result, totals, sizeof totals);
}

KERNEL __attribute__((noinline)) void multiply_codes(int rows, const struct matrix *matrix, int output,
                                                     const struct byte_block *inputs, float *result) {
    if (matrix->format == CODES4) multiply_format(rows, CODES4, matrix, output, inputs, result);
    if (matrix->format == CODES5) multiply_format(rows, CODES5, matrix, output, inputs, result);
    if (matrix->format == CODES6) multiply_format(rows, CODES6, matrix, output, inputs, result);
    if (matrix->format == FP4) multiply_format(rows, FP4, matrix, output, inputs, result);
    if (matrix->format == CODES8 && MULTIPLIES_BYTES) multiply_format(rows, CODES8, matrix, output, inputs, result);
}
