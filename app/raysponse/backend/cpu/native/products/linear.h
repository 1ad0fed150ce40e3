// Matrices applied to every row of the step, with what follows them done while the sums are at hand.
#pragma once

#include "codes.h"
#include "fixed.h"
#include "functions.h"

#define SLAB_ROWS 96
#define STREAM_AHEAD_BYTES 1024
#define PLANE_AHEAD_BYTES 256

#define FLOAT_FORMATS (1 << FLOAT16 | 1 << FLOAT32)
#define FIXED_FORMATS (1 << INT16 | 1 << INT8)
#define CODE_FORMATS (1 << CODES4 | 1 << CODES5 | 1 << CODES6 | 1 << CODES8 | 1 << FP4)

// Adds slabs of about equal size for these many slots, from the start of the next tile. Returns the first slot.
KERNEL int add_slabs(struct arrangement *arrangement, int count, int expert) {
    while (arrangement->slot_count % TILE_ROWS) arrangement->slots[arrangement->slot_count++].slab = -1;
    int first = arrangement->slot_count;
    for (int slabs = divide_up(count, SLAB_ROWS); slabs > 0; slabs--) {
        int own = min(count, round_up(divide_up(count, slabs), TILE_ROWS));
        arrangement->slabs[arrangement->slab_count] = (struct slab){arrangement->slot_count, own, expert};
        for (int index = 0; index < own; index++, arrangement->slot_count++)
            arrangement->slots[arrangement->slot_count] =
                (struct slot){arrangement->slot_count, arrangement->slab_count};
        arrangement->slab_count++;
        count -= own;
    }
    return first;
}

KERNEL void arrange_rows(struct model *model) {
    model->plain.slab_count = 0;
    model->plain.slot_count = 0;
    add_slabs(&model->plain, model->row_count, 0);
}

INLINE const struct arrangement *arrangement_of(const struct model *model, const struct linear *linear) {
    return linear->layout == ROWS ? &model->plain : &model->routed;
}

// A slab's bytes are [block][row].
INLINE struct byte_block *bytes_of(const struct operands *operands, const struct slab *slab, int inputs) {
    return (struct byte_block *)operands->bytes + (size_t)slab->first * (inputs / BLOCK);
}

// Writes up to GROUP inputs of a slot, from `column` on, in each form that the formats need.
INLINE void write_operands(const struct operands *operands, unsigned formats, const struct slab *slab, int slot,
                           int inputs, int column, const float *values, int count) {
    size_t first = tiled(inputs, slot, column);
    for (int at = 0; formats & 1 << BFLOAT16 && at < count; at += LANES)
        store_operands(operand_tiles(operands) + first + at / SIDE * TILE + at % SIDE, load(values + at));
    for (int at = 0; formats & FLOAT_FORMATS && at < count; at += LANES)
        store(operands->floats + first + at / SIDE * TILE + at % SIDE, load(values + at));
    if (formats & FIXED_FORMATS) {
        float *scales = fixed_rows_at(operands, inputs, slot - slot % TILE_ROWS).scales + column / GROUP * TILE_ROWS;
        scales[slot % TILE_ROWS] = to_fixed(values, count, ACTIVATION_LENGTH, operands->fixed + first, TILE);
    }
    for (int at = 0; formats & CODE_FORMATS && at < count; at += BLOCK)
        to_bytes(values + at,
                 bytes_of(operands, slab, inputs) + (column + at) / BLOCK * slab->count + slot - slab->first);
}

KERNEL void prepare_item(const void *context, int number) {
    const struct task *task = context;
    const struct linear *linear = task->arguments;
    const struct arrangement *arrangement = arrangement_of(task->model, linear);
    struct slot slot = arrangement->slots[number];
    if (slot.slab < 0) return;
    const float *input = row_of(linear->input, linear->layout == SLOTS ? number : slot.row);
    float scale = linear->norm ? inverse_root_mean_square(input, linear->input.count, linear->epsilon) : 1;
    int inputs = round_up(linear->input.count, BLOCK);
    for (int column = 0; column < inputs; column += GROUP) {
        int count = min(GROUP, inputs - column);
        ALIGNED float normalized[GROUP];
        for (int at = 0; linear->norm && at < count; at += LANES)
            store(normalized + at, load(input + column + at) * scale * load(linear->norm + column + at));
        write_operands(&task->model->operands, linear->formats, &arrangement->slabs[slot.slab], number, inputs, column,
                       linear->norm ? normalized : input + column, count);
    }
}

// A single tile reads a panel once, as a stream. Several read it from the cache, and each fetches its share of the
// next panel meanwhile, so that memory and arithmetic overlap.
INLINE struct prefetch plan_prefetch(const void *panel, size_t bytes, int pace, int lead, int first_row, int rows) {
    if (rows <= TILE_ROWS) return (struct prefetch){(const char *)panel + lead, pace};
    const char *share = (const char *)panel + bytes + bytes * first_row / rows;
    return (struct prefetch){share, divide_up(pace * min(TILE_ROWS, rows - first_row), rows)};
}

// `first` counts from the start of the slab.
INLINE void multiply_tile(const struct operands *operands, const struct matrix *matrix, const struct slab *slab,
                          int first, int column, float *result) {
    int inputs = matrix->inputs;
    int bricks = inputs / SIDE;
    int rows = min(TILE_ROWS, slab->count - first);
    if (1 << matrix->format & FIXED_FORMATS) {
        struct fixed_panel panel = fixed_panel_of(matrix, column);
        int pace = slice_bytes(matrix->format);
        struct prefetch ahead = plan_prefetch(panel.slices, bricks * pace, pace, PLANE_AHEAD_BYTES, first, slab->count);
        struct fixed_rows input = fixed_rows_at(operands, inputs, slab->first + first);
        return multiply_fixed(rows, matrix->format, input, panel, bricks, ahead, result);
    }
    const void *panel = float_panel_of(matrix, column);
    int pace = 2 * SIDE * float_bytes(matrix->format);
    struct prefetch ahead = plan_prefetch(panel, inputs / 2 * pace, pace, STREAM_AHEAD_BYTES, first, slab->count);
    size_t input = tiled(inputs, slab->first + first, 0);
    if (matrix->format == BFLOAT16)
        multiply_bfloat16(rows, operand_tiles(operands) + input, panel, bricks, ahead, result);
    else
        multiply_floats(rows, matrix->format, operands->floats + input, panel, bricks, ahead, result);
}

// `result` is [row][SIDE], and lacks the matrix's factor and bias.
KERNEL void multiply_panel(const struct operands *operands, const struct matrix *matrix, const struct slab *slab,
                           int column, float *result) {
    if (1 << matrix->format & CODE_FORMATS)
        return multiply_codes(slab->count, matrix, column, bytes_of(operands, slab, matrix->inputs), result);
    for (int first = 0; first < slab->count; first += TILE_ROWS)
        multiply_tile(operands, matrix, slab, first, column, result + first * SIDE);
}

INLINE vector output_of(const struct matrix *matrix, const float *sums, int column) {
    return multiply_add(load(sums), broadcast(matrix->factor),
                        matrix->bias ? load(matrix->bias + column) : broadcast(0));
}

INLINE vector gated(const struct linear *linear, vector gate, vector up) {
    if (linear->activation != CLAMPED_SILU) return activate(linear->activation, gate) * up;
    vector limit = broadcast(linear->limit);
    gate = minimum(limit, gate);
    return times_sigmoid(gate, gate * linear->alpha) * (maximum(-limit, minimum(limit, up)) + 1);
}

INLINE int panels_of(const struct linear *linear) {
    int outputs = 0;
    for (int index = 0; index < linear->product_count; index++) outputs += linear->products[index].matrix->outputs;
    return outputs / SIDE;
}

// An item is one panel by one slab.
KERNEL void linear_item(const void *context, int item) {
    const struct task *task = context;
    const struct linear linear = *(const struct linear *)task->arguments;
    int panels = panels_of(&linear);
    const struct slab slab = arrangement_of(task->model, &linear)->slabs[item / panels];
    const struct product *product = linear.products;
    int column = item % panels * SIDE;
    for (; column >= product->matrix->outputs; product++) column -= product->matrix->outputs;

    ALIGNED float sums[SLAB_ROWS * SIDE], gate_sums[SLAB_ROWS * SIDE];
    const struct matrix *matrix = product->matrix + slab.expert;
    const struct matrix *gate = product->gate ? product->gate + slab.expert : NULL;
    if (gate) multiply_panel(&task->model->operands, gate, &slab, column, gate_sums);
    multiply_panel(&task->model->operands, matrix, &slab, column, sums);

    struct columns output = product->output;
    if (!output.values) output.values = task->model->logits;
    for (int at = 0; at < slab.count * SIDE; at += LANES) {
        int own = column + at % SIDE;
        vector result = output_of(matrix, sums + at, own);
        if (gate) result = gated(&linear, output_of(gate, gate_sums + at, own), result);
        float *to = row_of(output, slab.first + at / SIDE) + own;
        result = multiply_add(result, broadcast(linear.scale), linear.adds ? load(to) : broadcast(0));
        store(to, linear.cap ? soft_cap(result, linear.cap) : result);
    }
}

KERNEL void apply_linear(struct model *model, const struct linear *linear) {
    const struct arrangement *arrangement = arrangement_of(model, linear);
    run_items(model, linear, prepare_item, arrangement->slot_count);
    run_items(model, linear, linear_item, arrangement->slab_count * panels_of(linear));
}
