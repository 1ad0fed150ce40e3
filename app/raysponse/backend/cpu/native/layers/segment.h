// What attention over one segment of the context needs, whatever the cache's format.
#pragma once

#include "cache.h"

#define SEGMENT_BLOCKS (256 / SIDE)
#define MAX_HEAD_BRICKS (MAX_HEAD_SIZE / SIDE)
#define MAX_SEGMENT_BRICKS (SEGMENT_BLOCKS * 2 * MAX_HEAD_BRICKS)

struct segment {
    const bfloat16 **heads;     // One key-value head, in each of its blocks.
    const bfloat16 **upcoming;  // A brick to prefetch for each that is multiplied.
    int start, blocks, head_bricks;
};

// A tile of queries, and their results over the segments so far.
struct queries {
    ALIGNED operand tiles[MAX_HEAD_BRICKS][TILE];
    ALIGNED int16_t fixed[MAX_HEAD_BRICKS][TILE];  // The same in fixed point, if the cache is.
    ALIGNED float results[MAX_HEAD_BRICKS][TILE];  // Not yet divided by the totals.
    vector totals[TILE_ROWS];                      // Of the weights, lane by lane.
    float scales[TILE_ROWS];                       // Of `fixed`.
    float peaks[TILE_ROWS];                        // The highest score, to which the weights are relative.
    int starts[TILE_ROWS], ends[TILE_ROWS];        // The positions that each sees.
    int count;
};

// Hides the positions outside start to end, which count from the first block.
INLINE void mask(float *scores, int blocks, int start, int end) {
    if (start <= 0 && end >= blocks * SIDE) return;
    integers lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int position = 0; position < blocks * SIDE; position += LANES) {
        float *at = scores + position / SIDE * TILE + position % SIDE;
        integers seen = (lanes >= start - position) & (lanes < end - position);
        store(at, (vector)(((integers)load(at) & seen) | ((integers)broadcast(-INFINITY) & ~seen)));
    }
}

// Masks one query's scores, and rescales what it has so far to its new peak, which this returns.
INLINE float raise_peak(const struct segment *segment, struct queries *queries, int query, float *scores) {
    mask(scores, segment->blocks, queries->starts[query] - segment->start, queries->ends[query] - segment->start);
    vector left = broadcast(queries->peaks[query]), right = left;
    for (int at = 0; at < segment->blocks * TILE; at += TILE)
        left = maximum(left, load(scores + at)), right = maximum(right, load(scores + at + LANES));
    float peak = lane_maximum(maximum(left, right));
    if (peak == queries->peaks[query]) return peak;
    vector decay = power_of_two(broadcast(queries->peaks[query] - peak));
    queries->totals[query] *= decay;
    for (int brick = 0; brick < segment->head_bricks; brick++) {
        float *result = queries->results[brick] + query * SIDE;
        store(result, load(result) * decay);
        store(result + LANES, load(result + LANES) * decay);
    }
    return queries->peaks[query] = peak;
}
