// A model's memory, and the checks that keep a step inside it.
#include "model.h"

#include <stdlib.h>
#include <sys/mman.h>

// Hands out the next piece of the model's memory. Before there is any, this only adds up the size.
static void *take(struct model *model, size_t bytes) {
    void *piece = (void *)((uintptr_t)model->memory + model->memory_bytes);
    model->memory_bytes += (bytes + 63) / 64 * 64;
    return piece;
}

static struct arrangement take_arrangement(struct model *model, size_t slots) {
    struct slab *slabs = take(model, slots * sizeof(struct slab));
    return (struct arrangement){slabs, take(model, slots * sizeof(struct slot))};
}

static void lay_out(struct model *model) {
    const struct sizes *sizes = &model->sizes;
    size_t rows = sizes->rows;
    size_t slots = (size_t)sizes->slots + model->instructions->tile_rows;
    size_t inputs = slots * sizes->inputs;
    model->memory_bytes = 0;
    model->cache = take(model, sizes->block_count * sizes->block_stride * sizeof(bfloat16));
    model->states = take(model, sizes->state_count * sizes->state_stride * sizeof(float));
    model->rows = take(model, rows * sizeof(struct row));
    model->sequences = take(model, rows * sizeof(struct sequence));
    model->query_ranges = take(model, rows * sizes->heads * sizeof(struct query_range));
    model->plain = take_arrangement(model, slots);
    model->routed = take_arrangement(model, slots);
    model->choices = take(model, slots * sizeof(struct choice));
    model->operands.tiles = take(model, inputs * sizeof(bfloat16));
    model->operands.floats = take(model, inputs * sizeof(float));
    model->operands.fixed = take(model, inputs * sizeof(int16_t));
    model->operands.fixed_scales = take(model, (inputs / GROUP + slots) * sizeof(float));
    model->operands.bytes = take(model, inputs * 2);  // With their scales and sums.
}

struct model *model_create(const struct instruction_set *instructions, const struct sizes *sizes, int threads) {
    struct model *model = calloc(1, sizeof *model);
    if (!model) return NULL;
    model->instructions = instructions;
    model->sizes = *sizes;
    lay_out(model);
    // A page becomes resident when it is first written, so the cache costs only what is used.
    void *memory = mmap(NULL, model->memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) {
#ifdef MADV_HUGEPAGE
        madvise(memory, model->memory_bytes, MADV_HUGEPAGE);
#endif
        model->memory = memory;
        lay_out(model);
        model->pool = pool_create(threads);
    }
    if (model->pool) return model;
    model_free(model);
    return NULL;
}

void model_free(struct model *model) {
    if (model->pool) pool_destroy(model->pool);
    if (model->memory) munmap(model->memory, model->memory_bytes);
    free(model);
}

static bool all_within(const int32_t *values, size_t count, int least, int end) {
    for (size_t index = 0; index < count; index++)
        if (values[index] < least || values[index] >= end) return false;
    return true;
}

static const char *set_step(struct model *model, const struct step *step) {
    const struct sizes *sizes = &model->sizes;
    if (step->token_count > (size_t)sizes->rows) return "The step has more tokens than step_tokens.";
    if (!all_within(step->tokens, step->token_count, -step->embedding_count, sizes->vocabulary))
        return "A token is outside the vocabulary.";
    if (!all_within(step->blocks, step->block_count, 0, sizes->block_count)) return "A block is outside the cache.";
    size_t row = 0, block = 0;
    for (size_t index = 0; index < step->span_count; index++) {
        const struct span *span = &step->spans[index];
        if (span->start < 0 || span->end <= span->start) return "A span is empty.";
        int rows = span->end - span->start;
        if (row + rows > step->token_count) return "A span has too few tokens.";
        if (sizes->state_count && !all_within(&span->state, 1, 0, sizes->state_count))
            return "A state is outside the cache.";
        float *state = model->states + span->state * sizes->state_stride;
        model->sequences[index] = (struct sequence){row, rows, state, span->start == 0};
        for (int position = span->start; position < span->end; position++, row++) {
            bool is_output = position >= span->end - span->outputs;
            model->rows[row] = (struct row){step->tokens[row], position, step->blocks + block, is_output};
        }
        if (sizes->block_count) block += (span->end - 1) / model->instructions->side + 1;
        if (block > step->block_count) return "A span has too few blocks.";
    }
    model->row_count = row;
    model->sequence_count = step->span_count;
    model->embeddings = step->embeddings;
    model->logits = step->logits;
    return NULL;
}

const char *model_run(struct model *model, const struct program *program, const struct step *step) {
    const char *problem = set_step(model, step);
    if (problem) return problem;
    model->instructions->run(model, program);
    return NULL;
}
