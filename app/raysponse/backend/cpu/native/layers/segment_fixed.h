// Attention over one segment of a cache in fixed point, where each position's key and value have a scale each.
#pragma once

#include "segment.h"

// A query's weights add up to this at most. Times VALUE_LENGTH, with room for rounding, it is below 2^31.
#define WEIGHTS_TOTAL 265000

INLINE void score_rows(int rows, const struct segment *segment, const struct queries *queries, float *scores) {
    const bfloat16 **upcoming = segment->upcoming;
    for (int block = 0; block < segment->blocks; block++, scores += TILE) {
        const bfloat16 *keys = segment->heads[block];
        integers sums[TILE_ROWS][2];
        clear_sums(rows, sums);
        ROLLED for (int brick = 0; brick < segment->head_bricks; brick++) {
            add_fixed_brick(rows, INT16, sums, queries->fixed[brick], (const char *)(keys + brick * BRICK),
                            slice_bytes(INT16), (const char *)*upcoming++);
        }
        const float *scales = cached_scales(keys, segment->head_bricks * SIDE);
        UNROLLED for (int index = 0; index < 2 * rows; index++) {
            vector sum = to_floats(sums[index / 2][index % 2]);
            store(scores + index * LANES, sum * load(scales + index % 2 * LANES) * queries->scales[index / 2]);
        }
    }
}

// Turns one query's scores into weights that include the values' scales. Returns the weights' own scale.
INLINE float weigh_fixed(const struct segment *segment, struct queries *queries, int query, float *scores,
                         int16_t *weights) {
    float peak = raise_peak(segment, queries, query, scores);
    int blocks = segment->blocks;
    vector total = broadcast(0), scaled_total = total, highest = total;
    for (int block = 0; block < blocks; block++) {
        const float *scales = cached_scales(segment->heads[block], segment->head_bricks * SIDE) + SIDE;
        float *at = scores + block * TILE;
        vector left = power_of_two(load(at) - peak), right = power_of_two(load(at + LANES) - peak);
        total += left + right;
        left *= load(scales), right *= load(scales + LANES);
        scaled_total += left + right;
        highest = maximum(highest, maximum(left, right));
        store(at, left);
        store(at + LANES, right);
    }
    queries->totals[query] += total;
    float by_total = lane_sum(scaled_total) / WEIGHTS_TOTAL, by_highest = lane_maximum(highest) / INT16_MAX;
    float scale = (by_total > by_highest ? by_total : by_highest) + 1e-36f, inverse = 1 / scale;
    for (int at = 0; at < blocks * TILE; at += TILE)
        store_int16(weights + at, load(scores + at) * inverse, load(scores + at + LANES) * inverse);
    return scale;
}

INLINE void add_value_rows(int rows, const struct segment *segment, const int16_t *weights, const float *scales,
                           struct queries *queries) {
    const bfloat16 **upcoming = segment->upcoming + segment->blocks * segment->head_bricks;
    for (int brick = 0; brick < segment->head_bricks; brick++) {
        integers sums[TILE_ROWS][2];
        clear_sums(rows, sums);
        ROLLED for (int block = 0; block < segment->blocks; block++) {
            const bfloat16 *values = segment->heads[block] + (segment->head_bricks + brick) * BRICK;
            add_fixed_brick(rows, INT16, sums, weights + block * TILE, (const char *)values, slice_bytes(INT16),
                            (const char *)*upcoming++);
        }
        UNROLLED for (int index = 0; index < 2 * rows; index++) {
            float *to = queries->results[brick] + index * LANES;
            store(to, multiply_add(to_floats(sums[index / 2][index % 2]), broadcast(scales[index / 2]), load(to)));
        }
    }
}

KERNEL void attend_fixed(const struct segment *segment, struct queries *queries) {
    ALIGNED float scores[SEGMENT_BLOCKS * TILE], scales[TILE_ROWS];
    ALIGNED int16_t weights[SEGMENT_BLOCKS * TILE];
    WITH_CONSTANT_ROWS(score_rows, queries->count, segment, queries, scores)
    for (int query = 0; query < queries->count; query++)
        scales[query] = weigh_fixed(segment, queries, query, scores + query * SIDE, weights + query * SIDE);
    WITH_CONSTANT_ROWS(add_value_rows, queries->count, segment, weights, scales, queries)
}
