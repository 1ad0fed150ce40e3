// Layers that keep a state for each sequence in place of keys and values. Both take a sequence's tokens one by one, so
// a result doesn't depend on how the prompt was chunked.
#pragma once

#include "functions.h"

#define CONVOLUTION_COLUMNS 256
#define BLOCK_VECTORS (BLOCK / LANES)

INLINE int convolution_parts(const struct convolution *convolution) {
    return divide_up(convolution->values.count, CONVOLUTION_COLUMNS);
}

// An item is some columns of one sequence.
KERNEL void convolve_item(const void *context, int item) {
    const struct task *task = context;
    const struct convolution *convolution = task->arguments;
    const struct sequence *sequence = &task->model->sequences[item / convolution_parts(convolution)];
    int columns = convolution->values.count;
    int first = item % convolution_parts(convolution) * CONVOLUTION_COLUMNS;
    int end = min(first + CONVOLUTION_COLUMNS, columns);
    int past = convolution->width - 1;
    float *state = sequence->state + convolution->state_offset;
    for (int age = 0; sequence->is_new && age < past; age++)
        memset(state + age * columns + first, 0, (end - first) * sizeof(float));
    for (int row = sequence->first_row; row < sequence->first_row + sequence->rows; row++) {
        float *values = row_of(convolution->values, row);
        for (int column = first; column < end; column += LANES) {
            vector newer = load(values + column);
            vector sum = newer * load(convolution->weights + past * columns + column);
            for (int at = (past - 1) * columns + column; at >= 0; at -= columns) {
                vector older = load(state + at);
                store(state + at, newer);
                sum = multiply_add(older, load(convolution->weights + at), sum);
                newer = older;
            }
            store(values + column, activate(SILU, sum));
        }
    }
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// The state decays, and then moves what it recalls for the key towards the value. The output is what it then recalls
// for the query. `state` is [key_size][BLOCK].
INLINE void delta_step(float *state, int key_size, const float *query, const float *key, const float *value,
                       float decay, float beta, float *output) {
    vector for_key[BLOCK_VECTORS] = {0}, for_query[BLOCK_VECTORS] = {0}, change[BLOCK_VECTORS];
    for (int index = 0; index < key_size; index++) {
        UNROLLED for (int part = 0; part < BLOCK_VECTORS; part++) {
            vector held = load(state + index * BLOCK + part * LANES);
            for_key[part] = multiply_add(held, broadcast(key[index]), for_key[part]);
            for_query[part] = multiply_add(held, broadcast(query[index]), for_query[part]);
        }
    }
    vector products = broadcast(0);
    for (int at = 0; at < key_size; at += LANES) products = multiply_add(load(query + at), load(key + at), products);
    vector overlap = broadcast(lane_sum(products));
    UNROLLED for (int part = 0; part < BLOCK_VECTORS; part++) {
        change[part] = multiply_add(for_key[part], broadcast(-decay), load(value + part * LANES)) * beta;
        store(output + part * LANES, multiply_add(change[part], overlap, for_query[part] * decay));
    }
    for (int index = 0; index < key_size; index++) {
        UNROLLED for (int part = 0; part < BLOCK_VECTORS; part++) {
            float *held = state + index * BLOCK + part * LANES;
            store(held, multiply_add(change[part], broadcast(key[index]), load(held) * decay));
        }
    }
}

INLINE int delta_rule_parts(const struct delta_rule *rule) { return rule->heads * rule->value_size / BLOCK; }

// An item is BLOCK values of one sequence, whose part of the state stays in the processor's cache.
KERNEL void delta_rule_item(const void *context, int item) {
    const struct task *task = context;
    const struct delta_rule *rule = task->arguments;
    const struct sequence *sequence = &task->model->sequences[item / delta_rule_parts(rule)];
    int column = item % delta_rule_parts(rule) * BLOCK;
    int head = column / rule->value_size;
    int key_column = head / (rule->heads / rule->key_heads) * rule->key_size;
    float *state = sequence->state + rule->state_offset + (size_t)column * rule->key_size;
    if (sequence->is_new) memset(state, 0, rule->key_size * BLOCK * sizeof(float));
    for (int row = sequence->first_row; row < sequence->first_row + sequence->rows; row++) {
        float decay =
            expf(-rule->decay_rates[head] * softplus(row_of(rule->decays, row)[head] + rule->decay_biases[head]));
        float beta = 1 / (1 + expf(-row_of(rule->betas, row)[head]));
        delta_step(state, rule->key_size, row_of(rule->queries, row) + key_column, row_of(rule->keys, row) + key_column,
                   row_of(rule->values, row) + column, decay, beta, row_of(rule->output, row) + column);
    }
}
