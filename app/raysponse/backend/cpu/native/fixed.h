// Products in fixed point, for matrices of INT16 or INT8. One instruction multiplies twice as many 16-bit integers as
// floats, and activations of 16 bits keep their outliers without losing the rest.
//
// Each GROUP inputs have one scale for each row and one for each output. Their sum is exact: by Cauchy-Schwarz, it is
// at most the length of the activations times that of the weights, and the scales keep this below 2^31.
#pragma once

#include "tile.h"

#define ACTIVATION_LENGTH 32700  // packing.py holds the weights' share.
#define GROUP_BRICKS (GROUP / SIDE)
#define SLICE_INPUTS (SIDE / PLANES)
#define SCALES_BYTES (SIDE * sizeof(float))

INLINE int weight_bytes(enum format format) { return format == INT8 ? 1 : 2; }

// One panel of a matrix of integers.
struct fixed_panel {
    const char *slices;  // Its part of the first plane.
    size_t plane_bytes;
    const float *scales;
};

INLINE int slice_bytes(enum format format) { return BRICK / PLANES * weight_bytes(format); }

INLINE struct fixed_panel fixed_panel_of(const struct matrix *matrix, int output) {
    size_t panel = output / SIDE, share = (size_t)matrix->inputs / SIDE * slice_bytes(matrix->format);
    size_t plane_bytes = matrix->outputs / SIDE * share;
    const float *scales = (const float *)(matrix->weights + PLANES * plane_bytes);
    return (struct fixed_panel){matrix->weights + panel * share, plane_bytes,
                                scales + panel * divide_up(matrix->inputs, GROUP) * SIDE};
}

// All the weights of one output, as floats.
INLINE void unpack_fixed_output(const struct matrix *matrix, int output, float *weights) {
    struct fixed_panel panel = fixed_panel_of(matrix, output);
    for (int input = 0; input < matrix->inputs; input++) {
        const void *slice = panel.slices + input % SIDE / SLICE_INPUTS * panel.plane_bytes +
                            input / SIDE * slice_bytes(matrix->format);
        int index = (input % SLICE_INPUTS / 2 * SIDE + output % SIDE) * 2 + input % 2;
        int weight = matrix->format == INT8 ? ((const int8_t *)slice)[index] : ((const int16_t *)slice)[index];
        weights[input] = weight * panel.scales[input / GROUP * SIDE + output % SIDE];
    }
}

// The tiles and the scales, [group][TILE_ROWS], of the TILE_ROWS rows that begin at `row`.
struct fixed_rows {
    int16_t *tiles;
    float *scales;
};

INLINE struct fixed_rows fixed_rows_at(const struct model *model, int inputs, int row) {
    return (struct fixed_rows){model->fixed + (size_t)row * inputs, model->scales + row * divide_up(inputs, GROUP)};
}

struct fixing {
    const struct model *model;
    void *input;
    int inputs;
};

// What a unit is worth once a vector with these squares is scaled to that length.
INLINE float scale_to_length(vector squares, int length) {
    return sqrtf(lane_sum(squares) + 1e-34f) / length;  // The constant covers squares that underflow.
}

// One row of some tiles. Returns its scale.
INLINE float fix_row(const operand *from, int tiles, int16_t *to) {
    vector left = broadcast(0), right = left;
    for (int at = 0; at < tiles * TILE; at += TILE) {
        left = multiply_add(load_operands(from + at), load_operands(from + at), left);
        right = multiply_add(load_operands(from + at + LANES), load_operands(from + at + LANES), right);
    }
    float scale = scale_to_length(left + right, ACTIVATION_LENGTH), inverse = 1 / scale;
    for (int at = 0; at < tiles * TILE; at += TILE)
        store_int16(to + at, load_operands(from + at) * inverse, load_operands(from + at + LANES) * inverse);
    return scale;
}

// An item is TILE_ROWS rows.
KERNEL void fix_item(const void *context, int item) {
    const struct fixing *fixing = context;
    int first = item * TILE_ROWS, rows = min(TILE_ROWS, fixing->model->row_count - first);
    struct fixed_rows fixed = fixed_rows_at(fixing->model, fixing->inputs, first);
    const operand *from = tiled(fixing->input, fixing->inputs, first, 0);
    for (int brick = 0, bricks = fixing->inputs / SIDE; brick < bricks; brick += GROUP_BRICKS)
        for (int row = 0, at = brick * TILE; row < rows; row++, at += SIDE)
            fixed.scales[brick / GROUP_BRICKS * TILE_ROWS + row] =
                fix_row(from + at, min(GROUP_BRICKS, bricks - brick), fixed.tiles + at);
}

// From tiles of operands to the model's `fixed` and `scales`.
KERNEL void fix(const struct model *model, void *input, int inputs) {
    pool_run(model->pool, fix_item, &(struct fixing){model, input, inputs}, divide_up(model->row_count, TILE_ROWS));
}

INLINE void add_fixed_pair(int rows, enum format format, integers sums[][2], const int16_t *inputs,
                           const char *weights) {
    integers left = format == INT8 ? load_int8(weights) : (integers)load(weights);
    integers right = format == INT8 ? load_int8(weights + SIDE) : (integers)load(weights + 2 * SIDE);
    UNROLLED for (int row = 0; row < rows; row++) {
        integers pair = (integers)INTRINSIC(set1_epi32)(*(const int32_t *)(inputs + row * SIDE));
        sums[row][0] = multiply_add_pairs(left, pair, sums[row][0]);
        sums[row][1] = multiply_add_pairs(right, pair, sums[row][1]);
    }
}

// The brick's slices lie `stride` apart, and so do those that it prefetches.
INLINE void add_fixed_brick(int rows, enum format format, integers sums[][2], const int16_t *tile, const char *slice,
                            size_t stride, const char *ahead) {
    UNROLLED_IF_NARROW for (int plane = 0; plane < PLANES; plane++, slice += stride, ahead += stride) {
        for (int line = 0; line < slice_bytes(format); line += 64) __builtin_prefetch(ahead + line, 0, 2);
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
    for (; bricks > 0; bricks -= GROUP_BRICKS, input.scales += TILE_ROWS, panel.scales += SIDE) {
        for (int line = 0; line < SIDE; line += 16) __builtin_prefetch(panel.scales + 4 * SIDE + line);
        integers sums[TILE_ROWS][2];
        clear_sums(rows, sums);
        ROLLED for (int brick = min(bricks, GROUP_BRICKS); brick > 0; brick--) {
            add_fixed_brick(rows, format, sums, input.tiles, panel.slices, panel.plane_bytes, ahead.next);
            input.tiles += TILE, panel.slices += slice_bytes(format), ahead.next += ahead.step;
        }
        UNROLLED for (int index = 0; index < 2 * rows; index++) {
            vector sum = to_floats(sums[index / 2][index % 2]) * load(panel.scales + index % 2 * LANES);
            float *to = result + index * LANES;
            store(to, multiply_add(sum, broadcast(input.scales[index / 2]), load(to)));
        }
    }
}

KERNEL __attribute__((noinline)) void multiply_fixed_panel(int rows, enum format format, struct fixed_rows input,
                                                           struct fixed_panel panel, int bricks, struct prefetch ahead,
                                                           float *result) {
    if (format == INT8) {
        WITH_CONSTANT_ROWS(multiply_fixed_rows, rows, INT8, input, panel, bricks, ahead, result)
    } else {
        WITH_CONSTANT_ROWS(multiply_fixed_rows, rows, INT16, input, panel, bricks, ahead, result)
    }
}
