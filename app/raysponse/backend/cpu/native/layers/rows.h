// What is done to one row at a time: its embedding, its rotation, norms and gates.
#pragma once

#include "linear.h"

// The embedding is packed like any matrix, so that a tied model holds it once.
KERNEL void embed_item(const void *context, int row) {
    const struct task *task = context;
    const struct embed *embed = task->arguments;
    const struct matrix *table = embed->table;
    int token = task->model->rows[row].token;
    float *output = row_of(embed->output, row);
    if (token < 0 && embed->takes_media) {
        size_t count = embed->output.count;
        memcpy(output, task->model->embeddings + (-1 - token) * count, count * sizeof(float));
        memset(output + count, 0, (table->inputs - count) * sizeof(float));
        return;
    }
    if (token < 0 || token >= table->outputs) token = 0;
    if (1 << table->format & CODE_FORMATS)
        unpack_coded_output(table, token, output);
    else if (1 << table->format & FIXED_FORMATS)
        unpack_fixed_output(table, token, output);
    else
        unpack_float_output(table, token, output);
    float scale = table->factor * embed->scale;
    for (int at = 0; at < table->inputs; at += LANES) store(output + at, load(output + at) * scale);
}

KERNEL void rotate_item(const void *context, int row) {
    const struct task *task = context;
    const struct rotate *rotate = task->arguments;
    float *output = row_of(rotate->output, row);
    int pairs = rotate->output.count / 2;
    for (int pair = 0; pair < pairs; pair++) {
        float angle = task->model->rows[row].position * rotate->frequencies[pair];
        output[pair] = cosf(angle) * rotate->scale;
        output[pairs + pair] = sinf(angle) * rotate->scale;
    }
}

KERNEL void norm_item(const void *context, int row) {
    const struct norm *norm = ((const struct task *)context)->arguments;
    for (int first = 0; first < norm->input.count; first += norm->size) {
        const float *input = row_of(norm->input, row) + first;
        float scale = inverse_root_mean_square(input, norm->size, norm->epsilon);
        for (int at = 0; at < round_up(norm->size, BLOCK); at += LANES) {
            vector addend = norm->addend.values ? load(row_of(norm->addend, row) + first + at) : broadcast(0);
            vector result = multiply_add(load(input + at) * scale, load(norm->weights + at), addend);
            store(row_of(norm->output, row) + first + at, result * norm->scale);
        }
    }
}

KERNEL void gate_item(const void *context, int row) {
    const struct gate *gate = ((const struct task *)context)->arguments;
    const float *gates = row_of(gate->gates, row);
    const float *values = row_of(gate->values, row);
    float *output = row_of(gate->output, row);
    for (int at = 0; at < round_up(gate->values.count, BLOCK); at += LANES) {
        vector factor = activate(gate->activation, gate->gates.count == 1 ? broadcast(*gates) : load(gates + at));
        store(output + at, multiply_add(factor, load(values + at), gate->adds ? load(output + at) : broadcast(0)));
    }
}

KERNEL void keep_outputs(struct model *model, const struct keep_outputs *keep) {
    int kept = 0;
    for (int row = 0; row < model->row_count; row++) {
        if (!model->rows[row].is_output) continue;
        for (const struct columns *buffer = keep->buffers; kept < row && buffer < keep->buffers + keep->count; buffer++)
            memcpy(row_of(*buffer, kept), row_of(*buffer, row), round_up(buffer->count, BLOCK) * sizeof(float));
        model->rows[kept++] = model->rows[row];
    }
    model->row_count = kept;
    arrange_rows(model);
}
