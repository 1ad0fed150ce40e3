// Products in fixed point, for matrices of INT16 or INT8. One instruction multiplies twice as many 16-bit integers as
// floats, and activations of 16 bits keep their outliers without losing the rest.
//
// Each GROUP inputs of a row have one scale, and the matrix's own groups divide those. A group's sum is exact: by
// Cauchy-Schwarz, it is at most the length of the activations times that of the weights, which is kept below 2^31.
#pragma once

#include "tile.h"

#define ACTIVATION_LENGTH 32700  // packing.py holds the weights' share.
#define GROUP_BRICKS (GROUP / SIDE)
#define SLICE_INPUTS (SIDE / PLANES)

INLINE int weight_bytes(enum format format) { return format == INT8 ? 1 : 2; }

// One panel of a matrix of integers.
struct fixed_panel {
    const char *slices;  // Its part of the first plane.
    size_t plane_bytes;
    const float16 *scales;
    int group_bricks;
};

INLINE int slice_bytes(enum format format) { return BRICK / PLANES * weight_bytes(format); }

INLINE struct fixed_panel fixed_panel_of(const struct matrix *matrix, int output) {
    size_t panel = output / SIDE;
    size_t share = (size_t)matrix->inputs / SIDE * slice_bytes(matrix->format);
    const float16 *scales = matrix->scales + panel * divide_up(matrix->inputs, matrix->group) * SIDE;
    return (struct fixed_panel){matrix->weights + panel * share, matrix->outputs / SIDE * share, scales,
                                matrix->group / SIDE};
}

// All the weights of one output, as floats.
INLINE void unpack_fixed_output(const struct matrix *matrix, int output, float *weights) {
    struct fixed_panel panel = fixed_panel_of(matrix, output);
    int column = output % SIDE;
    for (int input = 0; input < matrix->inputs; input++) {
        const void *slice =
            panel.slices + input % SIDE / SLICE_INPUTS * panel.plane_bytes + input / SIDE * slice_bytes(matrix->format);
        int index = (input % SLICE_INPUTS / 2 * SIDE + column) * 2 + input % 2;
        int weight = matrix->format == INT8 ? ((const int8_t *)slice)[index] : ((const int16_t *)slice)[index];
        vector scales = load_float16(panel.scales + input / matrix->group * SIDE + column / LANES * LANES);
        weights[input] = weight * scales[column % LANES];
    }
}

// The tiles and the scales, [group][TILE_ROWS], of the TILE_ROWS rows that begin at `row`.
struct fixed_rows {
    int16_t *tiles;
    float *scales;
};

INLINE struct fixed_rows fixed_rows_at(const struct operands *operands, int inputs, int row) {
    size_t groups = divide_up(inputs, GROUP);
    return (struct fixed_rows){operands->fixed + (size_t)row * inputs, operands->fixed_scales + row * groups};
}

// Scales some values to this length, and writes each SIDE of them `stride` apart. Returns what a unit is then worth.
INLINE float to_fixed(const float *values, int count, int length, int16_t *to, int stride) {
    vector left = broadcast(0), right = left;
    for (int at = 0; at < count; at += SIDE) {
        left = multiply_add(load(values + at), load(values + at), left);
        right = multiply_add(load(values + at + LANES), load(values + at + LANES), right);
    }
    float scale = sqrtf(lane_sum(left + right) + 1e-34f) / length;  // The constant covers squares that underflow.
    float inverse = 1 / scale;
    for (int at = 0; at < count; at += SIDE, to += stride)
        store_int16(to, load(values + at) * inverse, load(values + at + LANES) * inverse);
    return scale;
}

INLINE void add_fixed_pair(int rows, enum format format, integers sums[][2], const int16_t *inputs,
                           const char *weights) {
    integers left = format == INT8 ? load_int8_as_pairs(weights) : (integers)load(weights);
    integers right = format == INT8 ? load_int8_as_pairs(weights + SIDE) : (integers)load(weights + 2 * SIDE);
    UNROLLED for (int row = 0; row < rows; row++) {
        integers pair = broadcast_bytes(inputs + row * SIDE);
        sums[row][0] = multiply_add_pairs(left, pair, sums[row][0]);
        sums[row][1] = multiply_add_pairs(right, pair, sums[row][1]);
    }
}

// The brick's slices lie `stride` apart, and so do those that it prefetches.
INLINE void add_fixed_brick(int rows, enum format format, integers sums[][2], const int16_t *tile, const char *slice,
                            size_t stride, const char *ahead) {
    UNROLLED_IF_NARROW for (int plane = 0; plane < PLANES; plane++, slice += stride, ahead += stride) {
        prefetch_lines(ahead, slice_bytes(format));
        UNROLLED_IF_NARROW for (int input = 0; input < SLICE_INPUTS; input += 2) {
            add_fixed_pair(rows, format, sums, tile + plane * SLICE_INPUTS + input,
                           slice + input * SIDE * weight_bytes(format));
        }
    }
}

INLINE void clear_sums(int rows, integers sums[][2]) {
    UNROLLED for (int index = 0; index < 2 * rows; index++) { sums[index / 2][index % 2] = (integers){0}; }
}

INLINE void multiply_fixed_rows(int rows, enum format format, struct fixed_rows input, struct fixed_panel panel,
                                int bricks, struct prefetch ahead, float *result) {
    for (int index = 0; index < 2 * rows; index++) store(result + index * LANES, broadcast(0));
    for (int first = 0; first < bricks; first += panel.group_bricks, panel.scales += SIDE) {
        __builtin_prefetch(panel.scales + 8 * SIDE);
        integers sums[TILE_ROWS][2];
        clear_sums(rows, sums);
        ROLLED for (int left = min(bricks - first, panel.group_bricks); left > 0; left--) {
            add_fixed_brick(rows, format, sums, input.tiles, panel.slices, panel.plane_bytes, ahead.next);
            input.tiles += TILE;
            panel.slices += slice_bytes(format);
            ahead.next += ahead.step;
        }
        const float *row_scales = input.scales + first / GROUP_BRICKS * TILE_ROWS;
        vector scales[2] = {load_float16(panel.scales), load_float16(panel.scales + LANES)};
        UNROLLED for (int index = 0; index < 2 * rows; index++) {
            vector sum = to_floats(sums[index / 2][index % 2]) * scales[index % 2];
            float *to = result + index * LANES;
            store(to, multiply_add(sum, broadcast(row_scales[index / 2]), load(to)));
        }
    }
}

KERNEL __attribute__((noinline)) void multiply_fixed(int rows, enum format format, struct fixed_rows input,
                                                     struct fixed_panel panel, int bricks, struct prefetch ahead,
                                                     float *result) {
    if (format == INT8) {
        WITH_CONSTANT_ROWS(multiply_fixed_rows, rows, INT8, input, panel, bricks, ahead, result)
    } else {
        WITH_CONSTANT_ROWS(multiply_fixed_rows, rows, INT16, input, panel, bricks, ahead, result)
    }
}
