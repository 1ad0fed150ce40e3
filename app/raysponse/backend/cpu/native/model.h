// A model's memory and threads, and the step in progress.
#pragma once

#include "pool.h"
#include "program.h"

// Positions start to end of one sequence. The last `outputs` of them get logits.
struct span {
    int32_t start, end, outputs;
    int32_t state;  // Which recurrent state is the sequence's, if the model has them.
};

// One token of the step.
struct row {
    int token, position;
    const int32_t *blocks;  // Its sequence's.
    bool is_output;
};

// A span's rows, for the layers that keep a state.
struct sequence {
    int first_row, rows;
    float *state;
    bool is_new;
};

// Queries of one sequence that read one key-value head. Query q is head q % group of row q / group.
struct query_range {
    int first, end;
};

// Consecutive slots that meet a matrix together. They are few enough to stay in the processor's cache meanwhile.
struct slab {
    int first, count;
    int expert;
};

struct slot {
    int row;
    int slab;  // Or -1, where it only pads a tile.
};

// How a step's rows are laid out for a product. Without experts, row r is slot r.
struct arrangement {
    struct slab *slabs;
    struct slot *slots;
    int slab_count, slot_count;
};

struct choice {
    int expert, slot;
    float weight;
};

// A product's input, in the form that each format of matrix needs.
struct operands {
    void *tiles;
    float *floats;
    int16_t *fixed;
    float *fixed_scales;
    void *bytes;
};

struct instruction_set;

struct model {
    const struct instruction_set *instructions;
    struct pool *pool;
    struct sizes sizes;

    // A block holds `side` positions, as [layer][kv head][keys, values][head_size / side] bricks. In a fixed cache the
    // bricks are 16-bit integers, and each head's are followed by [keys, values][side] scales.
    bfloat16 *cache;
    float *states;

    int row_count, sequence_count;
    struct row *rows;
    struct sequence *sequences;
    struct query_range *query_ranges;
    struct arrangement plain, routed;
    struct choice *choices;  // [row][rank]
    struct operands operands;
    const float *embeddings;
    float *logits;

    void *memory;
    size_t memory_bytes;
};

struct instruction_set {
    const char *name;
    int side, tile_rows;
    bool multiplies_bytes;  // Whether it can run CODES8.
    void (*run)(struct model *model, const struct program *program);
};

// Those that this processor runs, best first, and then NULL.
const struct instruction_set *const *usable_instruction_sets(void);

// Reserves the cache and the step's buffers, and starts the threads. Returns NULL if the system refuses.
struct model *model_create(const struct instruction_set *instructions, const struct sizes *sizes, int threads);
void model_free(struct model *model);

struct step {
    const struct span *spans;
    const int32_t *tokens, *blocks;  // Those of each span, end to end.
    size_t span_count, token_count, block_count;
    const float *embeddings;
    int embedding_count;
    float *logits;
};

// Returns what is wrong with the step, or NULL once it has run.
const char *model_run(struct model *model, const struct program *program, const struct step *step);
