// Writes the step's keys and values into the paged cache.
//
// A key brick has a head's dimensions as inputs and a block's positions as outputs. A value brick has the reverse.
#pragma once

#include "fixed.h"
#include "functions.h"

#define VALUE_LENGTH 8000
#define CACHED_SCALES_BYTES (2 * SIDE * sizeof(float))

// The head's key bricks in that block. Its value bricks follow them.
INLINE bfloat16 *cached_head(const struct model *model, const struct attention *attention, int block, int kv_head) {
    size_t scales = model->sizes.has_fixed_cache ? CACHED_SCALES_BYTES / sizeof(bfloat16) : 0;
    size_t head_stride = 2 * attention->head_size * SIDE + scales;
    return model->cache + block * model->sizes.block_stride + attention->cache_offset + kv_head * head_stride;
}

// Those of the keys. The values' follow them.
INLINE float *cached_scales(const bfloat16 *head, int head_size) { return (float *)(head + 2 * head_size * SIDE); }

// A copy of a head times `scale`, which is first normalized if there is a norm.
INLINE void read_head(const struct attention *attention, const float *from, const float *norm, float scale, float *to) {
    if (norm) scale *= inverse_root_mean_square(from, attention->head_size, attention->epsilon);
    for (int at = 0; at < attention->head_size; at += LANES)
        store(to + at, load(from + at) * scale * (norm ? load(norm + at) : broadcast(1)));
}

// Gives a query or a key its position.
INLINE void rotate_head(const struct attention *attention, int row, float *head) {
    int pairs = attention->rotations.count / 2;
    const float *cosines = row_of(attention->rotations, row);
    const float *sines = cosines + pairs;
    int at = 0;
    for (; at + LANES <= pairs; at += LANES) {
        vector x = load(head + at), y = load(head + pairs + at);
        store(head + at, multiply_add(x, load(cosines + at), -(y * load(sines + at))));
        store(head + pairs + at, multiply_add(y, load(cosines + at), x * load(sines + at)));
    }
    for (; at < pairs; at++) {
        float x = head[at], y = head[pairs + at];
        head[at] = fmaf(x, cosines[at], -(y * sines[at]));
        head[pairs + at] = fmaf(y, cosines[at], x * sines[at]);
    }
}

INLINE void cache_row(const struct model *model, const struct attention *attention, int row, int kv_head) {
    int size = attention->head_size;
    int position = model->rows[row].position;
    int slot = position % SIDE;
    bfloat16 *keys = cached_head(model, attention, model->rows[row].blocks[position / SIDE], kv_head);
    bfloat16 *values = keys + size * SIDE + slot / 2 * 2 * SIDE + slot % 2;
    ALIGNED float key[MAX_HEAD_SIZE], value[MAX_HEAD_SIZE];
    read_head(attention, row_of(attention->keys, row) + kv_head * size, attention->key_norm, 1, key);
    read_head(attention, row_of(attention->values, row) + kv_head * size, attention->value_norm, 1, value);
    rotate_head(attention, row, key);

    // The block's next owner multiplies the values that we leave by zero, so they must be finite.
    bfloat16 key_bits[MAX_HEAD_SIZE], value_bits[MAX_HEAD_SIZE];
    if (model->sizes.has_fixed_cache) {
        float *scales = cached_scales(keys, size) + slot;
        scales[0] = to_fixed(key, size, ACTIVATION_LENGTH, (int16_t *)key_bits, SIDE);
        float scale = to_fixed(value, size, VALUE_LENGTH, (int16_t *)value_bits, SIDE);
        scales[SIDE] = scale < 1e30f ? scale : 1e30f;
    } else {
        for (int at = 0; at < size; at += LANES) {
            store_bfloat16(key_bits + at, load(key + at));
            store_bfloat16(value_bits + at, minimum(maximum(load(value + at), broadcast(-1e38f)), broadcast(1e38f)));
        }
    }
    for (int at = 0; at < size; at += 2) memcpy(keys + at * SIDE + slot * 2, key_bits + at, 4);
    for (int first = 0; first < size; first += SIDE)
        for (int at = 0; at < SIDE; at++) values[first * SIDE + at * 2] = value_bits[first + at];
}

// An item is one head of up to SIDE rows.
KERNEL void cache_item(const void *context, int item) {
    const struct task *task = context;
    int rows = task->model->row_count;
    int items_per_head = divide_up(rows, SIDE);
    int first = item % items_per_head * SIDE;
    for (int row = first; row < min(first + SIDE, rows); row++)
        cache_row(task->model, task->arguments, row, item / items_per_head);
}

KERNEL void cache_keys_and_values(struct model *model, const struct attention *attention) {
    run_items(model, attention, cache_item, attention->kv_heads * divide_up(model->row_count, SIDE));
}
