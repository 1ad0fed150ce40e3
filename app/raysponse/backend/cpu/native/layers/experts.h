// Sends rows to their experts, and sums what comes back. The experts themselves are linear operations over slots.
#pragma once

#include "linear.h"

// Picks one row's experts, best first.
KERNEL void choose_item(const void *context, int row) {
    const struct task *task = context;
    const struct routing *routing = task->arguments;
    const float *scores = row_of(routing->scores, row);
    struct choice *choices = task->model->choices + row * routing->choices;
    int experts = routing->scores.count;
    bool is_chosen[MAX_EXPERTS];
    memset(is_chosen, 0, experts);
    float total = 0;
    for (int rank = 0; rank < routing->choices; rank++) {
        int best = -1;
        for (int expert = 0; expert < experts; expert++)
            if (!is_chosen[expert] && (best < 0 || scores[expert] > scores[best])) best = expert;
        is_chosen[best] = true;
        choices[rank].expert = best;
        choices[rank].weight = expf(scores[best] - scores[choices[0].expert]);
        total += choices[rank].weight;
    }
    for (int expert = 0; !routing->renormalizes && expert < experts; expert++)
        if (!is_chosen[expert]) total += expf(scores[expert] - scores[choices[0].expert]);
    for (int rank = 0; rank < routing->choices; rank++) {
        float own_scale = routing->expert_scales ? routing->expert_scales[choices[rank].expert] : 1;
        choices[rank].weight *= own_scale * routing->scale / total;
    }
}

KERNEL void route(struct model *model, const struct routing *routing) {
    run_items(model, routing, choose_item, model->row_count);
    int experts = routing->scores.count;
    int choice_count = model->row_count * routing->choices;
    int counts[MAX_EXPERTS], next_slots[MAX_EXPERTS];
    memset(counts, 0, experts * sizeof(int));
    for (int index = 0; index < choice_count; index++) counts[model->choices[index].expert]++;
    model->routed.slab_count = 0;
    model->routed.slot_count = 0;
    for (int expert = 0; expert < experts; expert++)
        if (counts[expert]) next_slots[expert] = add_slabs(&model->routed, counts[expert], expert);
    for (int index = 0; index < choice_count; index++) {
        struct choice *choice = &model->choices[index];
        choice->slot = next_slots[choice->expert]++;
        model->routed.slots[choice->slot].row = index / routing->choices;
    }
}

// The sum runs in the order of the row's own choices, so it depends on no other row.
KERNEL void combine_item(const void *context, int row) {
    const struct task *task = context;
    const struct routing *routing = task->arguments;
    const struct choice *choices = task->model->choices + row * routing->choices;
    float *output = row_of(routing->output, row);
    for (int at = 0; at < round_up(routing->output.count, BLOCK); at += LANES) {
        vector sum = routing->adds ? load(output + at) : broadcast(0);
        for (const struct choice *choice = choices; choice < choices + routing->choices; choice++)
            sum = multiply_add(load(row_of(routing->results, choice->slot) + at), broadcast(choice->weight), sum);
        store(output + at, sum);
    }
}
