// Products of quantized matrices, whose codes have 4 to 8 bits, with inputs that are rounded to bytes.
//
// A lane holds one output's codes for a quad of inputs, and a block is eight quads. A block is unpacked once, and
// then meets every row. A format of b bits has b planes:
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

#define CODE_TILE_ROWS 4

// BLOCK inputs of one row. A sum that starts from a `less_` value takes that much off each code that it multiplies.
struct byte_block {
    int8_t values[BLOCK];
    float scale;
    float sum;  // Of the values, times the scale. An offset multiplies it.
    int32_t less_16;
    int32_t less_32[2];  // For each half.
};

INLINE void to_bytes(const float *values, struct byte_block *block) {
    vector peaks = broadcast(0);
    for (int at = 0; at < BLOCK; at += LANES) peaks = maximum(peaks, (vector)((bits)load(values + at) & 0x7fffffff));
    float scale = lane_maximum(peaks) / 127 + 1e-36f;
    float inverse = 1 / scale;
    for (int at = 0; at < BLOCK; at += LANES) store_int8(block->values + at, load(values + at) * inverse);
    int sums[2][2] = {0};  // By half of the block, and by pair of the quad.
    UNROLLED for (int at = 0; at < BLOCK; at += 2) {
        sums[at / (BLOCK / 2)][at / 2 % 2] += block->values[at] + block->values[at + 1];
    }
    block->scale = scale;
    block->sum = scale * (sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    block->less_16 = partial_sum(-16 * (sums[0][0] + sums[1][0]), -16 * (sums[0][1] + sums[1][1]));
    for (int half = 0; half < 2; half++) block->less_32[half] = partial_sum(-32 * sums[half][0], -32 * sums[half][1]);
}

INLINE int bits_of(enum format format) {
    return format == CODES8 ? 8 : format == CODES6 ? 6 : format == CODES5 ? 5 : 4;
}

// The code that stands for 0, in a matrix that has no offsets.
INLINE int zero_of(enum format format) { return format == FP4 ? 16 : 1 << (bits_of(format) - 1); }

// Where codes are multiplied as signed bytes, those of 8 bits get their top bit flipped, which takes 128 off them.
#ifdef HAS_SIGNED_CODES
#define FLIPPED_BIT 0x80
#else
#define FLIPPED_BIT 0
#endif

// What a product takes off each code. Codes of 5 and 6 bits would otherwise overflow a partial sum.
INLINE int centering_of(enum format format) {
    return format == CODES4 ? 0 : format == CODES8 ? FLIPPED_BIT : zero_of(format);
}

// Twice each FP4 value, which is an integer, plus 16.
static const uint8_t FP4_CODES[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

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
    if (format == CODES8) return (integers)((bits)load(first + quad * at->plane_bytes) ^ FLIPPED_BIT * 0x01010101u);
    bits codes = (bits)load(first + quad % 4 * at->plane_bytes) >> quad / 4 * 4 & 0x0f0f0f0f;
    if (format == FP4) return look_up_bytes(FP4_CODES, (integers)codes);
    if (format == CODES5) codes |= shifted_to_bit_4((bits)load(first + 4 * at->plane_bytes), quad) & 0x10101010;
    if (format == CODES6)
        codes |= shifted_to_bit_4((bits)load(first + (4 + quad / 4) * at->plane_bytes), quad % 4 * 2) & 0x30303030;
    return (integers)codes;
}

// The scale and the offset of a block's centered codes. With 6 bits, they are the scales of its two halves instead.
INLINE void load_factors(enum format format, bool has_offsets, const struct code_cursor *at, int side,
                         vector factors[2]) {
    factors[0] = load_float16(at->scales + side * LANES);
    factors[1] = has_offsets ? load_float16(at->scales + SIDE + side * LANES) : factors[0];
    if (at->fine) {
        factors[0] *= load_int8_as_floats(at->fine + side * LANES);
        factors[1] *= load_int8_as_floats(at->fine + SIDE + side * LANES);
    }
    if (format == CODES6) return;
    if (!has_offsets)
        factors[1] = factors[0] * (float)(centering_of(format) - zero_of(format));
    else if (centering_of(format))
        factors[1] = multiply_add(factors[0], broadcast(centering_of(format)), factors[1]);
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
            if (matrix->format == CODES8) code ^= FLIPPED_BIT;
            code -= centering_of(matrix->format);
            if (matrix->format == CODES6)
                weights[first + input] = code * factors[input / (BLOCK / 2)][lane];
            else
                weights[first + input] = code * factors[0][lane] + factors[1][lane];
        }
        advance_cursor(matrix, &at, &left);
    }
}

struct unpacked_block {
    integers codes[QUADS][2];
    vector factors[2][2];  // By side.
};

// Adds one block's products to the totals of up to CODE_TILE_ROWS rows. With a cursor, it unpacks the codes as it goes.
INLINE void add_code_tile(int rows, enum format format, const struct code_cursor *at,
                          const struct unpacked_block *block, const struct byte_block *inputs, vector totals[][2]) {
    int parts = format == CODES6 ? 2 : 1;  // Each has its own scale.
    UNROLLED for (int part = 0; part < parts; part++) {
        integers sums[CODE_TILE_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++) {
            const int32_t *start = format == CODES6 ? &inputs[row].less_32[part] : &inputs[row].less_16;
            bool has_start = centering_of(format) && format != CODES8;
            sums[row][0] = sums[row][1] = has_start ? broadcast_bytes(start) : (integers){0};
        }
        UNROLLED for (int quad = part * QUADS / parts; quad < (part + 1) * QUADS / parts; quad++) {
            integers left = at ? unpack_quad(format, at, 0, quad) : block->codes[quad][0];
            integers right = at ? unpack_quad(format, at, 1, quad) : block->codes[quad][1];
            left = in_register(left);
            right = in_register(right);
            UNROLLED for (int row = 0; row < rows; row++) {
                integers input = broadcast_bytes(inputs[row].values + 4 * quad);
                sums[row][0] = multiply_add_bytes(left, input, sums[row][0]);
                sums[row][1] = multiply_add_bytes(right, input, sums[row][1]);
            }
        }
        UNROLLED for (int index = 0; index < 2 * rows; index++) {
            const struct byte_block *input = &inputs[index / 2];
            const vector *factors = block->factors[index % 2];
            vector *total = &totals[index / 2][index % 2];
            vector sum = to_floats(complete_sums(sums[index / 2][index % 2])) * factors[part];
            if (format != CODES6) *total = multiply_add(factors[1], broadcast(input->sum), *total);
            *total = multiply_add(sum, broadcast(input->scale), *total);
        }
    }
}

// `inputs` is [block][rows]. With `is_one_tile`, `rows` must be a constant.
INLINE void multiply_code_rows(int rows, bool is_one_tile, enum format format, const struct matrix *matrix, int output,
                               const struct byte_block *restrict inputs, vector totals[restrict][2]) {
    struct code_cursor at = code_cursor_at(matrix, output);
    const struct matrix own = *matrix;  // The compiler can't know that writing the totals leaves it alone.
    for (int row = 0; row < rows; row++) totals[row][0] = totals[row][1] = broadcast(0);
    for (int first = 0, left = own.group; first < own.inputs; first += BLOCK, inputs += rows) {
        UNROLLED for (int plane = 0; plane < bits_of(format); plane++) {
            prefetch_lines(at.codes + plane * at.plane_bytes + BLOCKS_AHEAD * PLANE_BLOCK_BYTES, PLANE_BLOCK_BYTES);
        }
        __builtin_prefetch(at.scales + 16 * SIDE, 0, 2);
        if (at.fine) __builtin_prefetch(at.fine + 24 * SIDE, 0, 2);
        struct unpacked_block block;
        UNROLLED for (int side = 0; side < 2; side++)
            load_factors(format, own.has_offsets, &at, side, block.factors[side]);
        if (is_one_tile) {
            add_code_tile(rows, format, &at, &block, inputs, totals);
            if (rows > 2) __asm__("" : : "r"(totals) : "memory");  // There are no registers left for the totals.
        } else {
            UNROLLED for (int index = 0; index < 2 * QUADS; index++) {
                block.codes[index / 2][index % 2] = unpack_quad(format, &at, index % 2, index / 2);
            }
            int row = 0;
            ROLLED for (; row + CODE_TILE_ROWS <= rows; row += CODE_TILE_ROWS) {
                add_code_tile(CODE_TILE_ROWS, format, NULL, &block, inputs + row, totals + row);
            }
            if (rows & 2) add_code_tile(2, format, NULL, &block, inputs + row, totals + row);
            if (rows & 1) add_code_tile(1, format, NULL, &block, inputs + rows - 1, totals + rows - 1);
        }
        advance_cursor(&own, &at, &left);
    }
}

INLINE void multiply_format(int rows, enum format format, const struct matrix *matrix, int output,
                            const struct byte_block *inputs, float *result) {
    vector(*totals)[2] = (void *)result;
    switch (rows) {
        case 1: return multiply_code_rows(1, true, format, matrix, output, inputs, totals);
        case 2: return multiply_code_rows(2, true, format, matrix, output, inputs, totals);
        case 3: return multiply_code_rows(3, true, format, matrix, output, inputs, totals);
        case 4: return multiply_code_rows(4, true, format, matrix, output, inputs, totals);
        default: return multiply_code_rows(rows, false, format, matrix, output, inputs, totals);
    }
}

KERNEL __attribute__((noinline)) void multiply_codes(int rows, const struct matrix *matrix, int output,
                                                     const struct byte_block *inputs, float *result) {
    if (matrix->format == CODES4) multiply_format(rows, CODES4, matrix, output, inputs, result);
    if (matrix->format == CODES5) multiply_format(rows, CODES5, matrix, output, inputs, result);
    if (matrix->format == CODES6) multiply_format(rows, CODES6, matrix, output, inputs, result);
    if (matrix->format == FP4) multiply_format(rows, FP4, matrix, output, inputs, result);
    if (matrix->format == CODES8 && MULTIPLIES_BYTES) multiply_format(rows, CODES8, matrix, output, inputs, result);
}
