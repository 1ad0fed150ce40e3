// Runs a program's operations in order. Each is spread over the threads, and ends before the next begins.
#pragma once

#include "attention.h"
#include "experts.h"
#include "recurrent.h"
#include "rows.h"

KERNEL void run_operation(struct model *model, enum kind kind, const void *arguments) {
    switch (kind) {
        case EMBED: return run_items(model, arguments, embed_item, model->row_count);
        case ROTATE: return run_items(model, arguments, rotate_item, model->row_count);
        case NORM: return run_items(model, arguments, norm_item, model->row_count);
        case LINEAR: return apply_linear(model, arguments);
        case GATE: return run_items(model, arguments, gate_item, model->row_count);
        case CACHE: return cache_keys_and_values(model, arguments);
        case ATTEND: return attend(model, arguments);
        case ROUTE: return route(model, arguments);
        case COMBINE: return run_items(model, arguments, combine_item, model->row_count);
        case CONVOLVE:
            return run_items(model, arguments, convolve_item, model->sequence_count * convolution_parts(arguments));
        case DELTA_RULE:
            return run_items(model, arguments, delta_rule_item, model->sequence_count * delta_rule_parts(arguments));
        case KEEP_OUTPUTS: return keep_outputs(model, arguments);
    }
}

KERNEL void run(struct model *model, const struct program *program) {
    arrange_rows(model);
    for (int index = 0; index < program->count; index++)
        run_operation(model, program->operations[index].kind, program->operations[index].arguments);
}
