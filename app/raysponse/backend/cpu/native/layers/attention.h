// Causal attention over the paged cache. The queries that share a key-value head are the rows of a tile, whether they
// come from one token or from many.
//
// Softmax runs over one segment of the context at a time. Segments begin at fixed positions, and a masked position adds
// exactly zero, so a query's result doesn't depend on which others share its tile.
#pragma once

#include "segment_bfloat16.h"
#include "segment_fixed.h"

#define ITEM_TILES 4

struct attention_task {
    const struct model *model;
    const struct attention *attention;
    int range_count;
};

// One range of queries on one key-value head, and the entries of the block table that it reads.
struct attention_item {
    struct query_range queries;
    const int32_t *table;
    int kv_head, first_block, end_block;
};

KERNEL void attend_segment(const struct attention_task *task, const struct attention_item *item, int number,
                           const bfloat16 *upcoming[], struct queries *queries) {
    int first = max(number * SEGMENT_BLOCKS, queries->starts[0] / SIDE);
    int end = min((number + 1) * SEGMENT_BLOCKS, divide_up(queries->ends[queries->count - 1], SIDE));
    if (end <= first) return;
    const bfloat16 *heads[SEGMENT_BLOCKS];
    for (int block = first; block < end; block++)
        heads[block - first] = cached_head(task->model, task->attention, item->table[block], item->kv_head);
    struct segment segment = {heads, upcoming, first * SIDE, end - first, task->attention->head_size / SIDE};
    (task->model->sizes.has_fixed_cache ? attend_fixed : attend_bfloat16)(&segment, queries);
}

INLINE int first_seen(const struct attention *attention, int position) {
    return attention->window ? max(0, position + 1 - attention->window) : 0;
}

INLINE const float *query_of(const struct attention *attention, int row, int head) {
    return row_of(attention->queries, row) + head * attention->head_size * (1 + attention->has_gates);
}

INLINE void add_query(const struct model *model, const struct attention *attention, int row, int head,
                      struct queries *queries) {
    int query = queries->count++;
    int position = model->rows[row].position;
    int size = attention->head_size;
    float scale = LOG2_E * attention->scale;
    if (attention->position_beta) scale *= 1 + attention->position_beta * log1pf(position / attention->position_period);
    ALIGNED float values[MAX_HEAD_SIZE];
    read_head(attention, query_of(attention, row, head), attention->query_norm, scale, values);
    rotate_head(attention, row, values);
    bool is_fixed = model->sizes.has_fixed_cache;
    if (is_fixed)
        queries->scales[query] = to_fixed(values, size, ACTIVATION_LENGTH, queries->fixed[0] + query * SIDE, TILE);
    for (int at = 0; at < size; at += LANES) {
        if (!is_fixed) store_operands(queries->tiles[at / SIDE] + query * SIDE + at % SIDE, load(values + at));
        store(queries->results[at / SIDE] + query * SIDE + at % SIDE, broadcast(0));
    }
    // Without a sink the peak is still finite, since a query may see nothing of its tile's first segment.
    queries->peaks[query] = attention->sinks ? attention->sinks[head] * LOG2_E : -1e38f;
    queries->totals[query] = (vector){attention->sinks ? 1 : 0};
    queries->starts[query] = first_seen(attention, position);
    queries->ends[query] = position + 1;
}

INLINE void store_result(const struct attention *attention, int row, int head, const struct queries *queries,
                         int query) {
    int size = attention->head_size;
    float scale = 1 / lane_sum(queries->totals[query]);
    for (int at = 0; at < size; at += LANES) {
        vector result = load(queries->results[at / SIDE] + query * SIDE + at % SIDE) * scale;
        if (attention->has_gates) result = times_sigmoid(result, load(query_of(attention, row, head) + size + at));
        store(row_of(attention->output, row) + head * size + at, result);
    }
}

INLINE struct attention_item find_item(const struct attention_task *task, int number) {
    const struct attention *attention = task->attention;
    struct query_range range = task->model->query_ranges[number % task->range_count];
    int group = attention->heads / attention->kv_heads;
    const struct row *first = &task->model->rows[range.first / group];
    const struct row *last = &task->model->rows[(range.end - 1) / group];
    return (struct attention_item){range, first->blocks, number / task->range_count % attention->kv_heads,
                                   first_seen(attention, first->position) / SIDE, last->position / SIDE + 1};
}

// The processor's own prefetcher loses the trail at every block. So list a segment's worth of bricks, from `block` on
// and into the next item, in the order in which they lie in memory.
INLINE void list_upcoming(const struct attention_task *task, const struct attention_item *item,
                          const struct attention_item *next, int block, const bfloat16 *upcoming[]) {
    int size = task->attention->head_size;
    for (int end = block + SEGMENT_BLOCKS; block < end; block++) {
        const struct attention_item *owner = block < item->end_block ? item : next;
        int entry = owner == item ? block : min(next->first_block + block - item->end_block, next->end_block - 1);
        const bfloat16 *head = cached_head(task->model, task->attention, owner->table[entry], owner->kv_head);
        for (int brick = 0; brick < 2 * size / SIDE; brick++) *upcoming++ = head + brick * BRICK;
        if (task->model->sizes.has_fixed_cache) prefetch_lines(cached_scales(head, size), CACHED_SCALES_BYTES);
    }
}

// An item's tiles take turns on each segment while that is in the processor's cache.
KERNEL void attend_item(const void *context, int number) {
    const struct attention_task *task = context;
    const struct attention *attention = task->attention;
    struct attention_item item = find_item(task, number);
    struct attention_item next = find_item(task, number + 1);
    int group = attention->heads / attention->kv_heads;
    int first_head = item.kv_head * group;
    int count = item.queries.end - item.queries.first;

    struct queries tiles[ITEM_TILES];
    for (int tile = 0; tile < ITEM_TILES; tile++) tiles[tile].count = 0;
    for (int index = 0, query = item.queries.first; index < count; index++, query++)
        add_query(task->model, attention, query / group, first_head + query % group, &tiles[index / TILE_ROWS]);
    for (int segment = item.first_block / SEGMENT_BLOCKS; segment * SEGMENT_BLOCKS < item.end_block; segment++) {
        const bfloat16 *upcoming[MAX_SEGMENT_BRICKS];
        list_upcoming(task, &item, &next, (segment + 1) * SEGMENT_BLOCKS, upcoming);
        for (int tile = 0; tile < divide_up(count, TILE_ROWS); tile++)
            attend_segment(task, &item, segment, upcoming, &tiles[tile]);
    }
    for (int index = 0, query = item.queries.first; index < count; index++, query++)
        store_result(attention, query / group, first_head + query % group, &tiles[index / TILE_ROWS],
                     index % TILE_ROWS);
}

// Cuts each sequence's queries into items. Returns how many.
KERNEL int plan_query_ranges(const struct model *model, int group) {
    int count = 0;
    for (int first = 0, end = 0; first < model->row_count; first = end) {
        while (end < model->row_count && model->rows[end].blocks == model->rows[first].blocks) end++;
        for (int query = first * group; query < end * group; query += ITEM_TILES * TILE_ROWS)
            model->query_ranges[count++] =
                (struct query_range){query, min(query + ITEM_TILES * TILE_ROWS, end * group)};
    }
    return count;
}

KERNEL void attend(const struct model *model, const struct attention *attention) {
    struct attention_task task = {model, attention, plan_query_ranges(model, attention->heads / attention->kv_heads)};
    pool_run(model->pool, attend_item, &task, attention->kv_heads * task.range_count);
}
