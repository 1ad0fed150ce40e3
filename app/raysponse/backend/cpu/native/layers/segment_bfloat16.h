// Attention over one segment of a cache in bfloat16.
#pragma once

#include "segment.h"

INLINE void multiply_listed_rows(int rows, const operand *tiles, const bfloat16 *bricks[], const bfloat16 *upcoming[],
                                 int count, const float *initial, float *result) {
    vector sums[TILE_ROWS][2];
    load_sums(rows, sums, initial);
    for (int index = 0; index < count; index++)
        add_brick(rows, sums, tiles + index * TILE, bricks[index],
                  &(struct prefetch){(char *)upcoming[index], PAIR_BYTES});
    store_sums(rows, sums, result);
}

// Prefetches one of the upcoming bricks for each that it multiplies.
KERNEL __attribute__((noinline)) void multiply_listed(int rows, const operand *tiles, const bfloat16 *bricks[],
                                                      const bfloat16 *upcoming[], int count, const float *initial,
                                                      float *result) {
    WITH_CONSTANT_ROWS(multiply_listed_rows, rows, tiles, bricks, upcoming, count, initial, result)
}

// Turns one query's scores into weights.
INLINE void weigh(const struct segment *segment, struct queries *queries, int query, float *scores, operand *weights) {
    float peak = raise_peak(segment, queries, query, scores);
    vector total = broadcast(0);
    for (int at = 0, end = segment->blocks * TILE; at < end; at += TILE) {
        vector left = power_of_two(load(scores + at) - peak), right = power_of_two(load(scores + at + LANES) - peak);
        store_operands(weights + at, left);
        store_operands(weights + at + LANES, right);
        total += left + right;
    }
    queries->totals[query] += total;
}

KERNEL void attend_bfloat16(const struct segment *segment, struct queries *queries) {
    int blocks = segment->blocks, head_bricks = segment->head_bricks;
    ALIGNED float scores[SEGMENT_BLOCKS * TILE];
    ALIGNED operand weights[SEGMENT_BLOCKS * TILE];
    const bfloat16 *keys[MAX_HEAD_BRICKS], *values[MAX_HEAD_BRICKS][SEGMENT_BLOCKS], **upcoming = segment->upcoming;
    for (int block = 0; block < blocks; block++, upcoming += head_bricks) {
        for (int brick = 0; brick < head_bricks; brick++) {
            keys[brick] = segment->heads[block] + brick * BRICK;
            values[brick][block] = segment->heads[block] + (head_bricks + brick) * BRICK;
        }
        multiply_listed(queries->count, queries->tiles[0], keys, upcoming, head_bricks, NULL, scores + block * TILE);
    }
    for (int query = 0; query < queries->count; query++)
        weigh(segment, queries, query, scores + query * SIDE, weights + query * SIDE);
    for (int brick = 0; brick < head_bricks; brick++, upcoming += blocks) {
        float *results = queries->results[brick];
        multiply_listed(queries->count, weights, values[brick], upcoming, blocks, results, results);
    }
}
