// A model as the kernels see it: a list of operations on rows of floats, one row for each token of a step.
// Python writes these structs, and structs.py mirrors them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define BLOCK 32   // Every width is padded with zeros to a multiple of this.
#define GROUP 256  // The inputs that share a scale in fixed point.
#define PLANES 4
#define MAX_HEAD_SIZE 512
#define MAX_PRODUCTS 4
#define MAX_EXPERTS 1024

typedef uint16_t bfloat16;
typedef uint16_t float16;

// A matrix is cut into panels of `side` outputs, which is two vectors. A brick is `side` inputs of a panel, with each
// two inputs adjacent: [side / 2][side][2]. Cached keys and values are bricks too.
//
// Integers are spread over planes that lie far apart, since a core reads several streams faster than one.
enum format {
    BFLOAT16,  // [panel][brick]
    FLOAT16,   // [panel][input][side]
    FLOAT32,   // The same.
    INT16,     // [PLANES][panel][brick]: each plane has a quarter of the brick's inputs. See fixed.h.
    INT8,      // The same.
    CODES4,    // [bits][panel][block][side][4 bytes]. See codes.h.
    CODES5,
    CODES6,
    CODES8,
    FP4,
};

struct matrix {
    const char *weights;
    const float16 *scales;  // [panel][group][scales, and any offsets][side]. Formats of floats have none.
    const int8_t *fine;     // [panel][block][2][side], which multiply the scales and offsets; or NULL.
    const float *bias;      // Or NULL.
    int inputs, outputs;
    enum format format;
    int group;     // How many inputs share a scale.
    float factor;  // On every weight. It keeps the scales within float16's range.
    bool has_offsets;
};

// Some columns of a buffer of rows.
struct columns {
    float *values;
    int stride, count;
};

enum activation { SILU, GELU_TANH, SIGMOID, CLAMPED_SILU };

// Which rows a linear operation reads and writes. A slot is a row's turn at one of its experts.
enum layout { ROWS, ROWS_TO_SLOTS, SLOTS };

struct embed {
    const struct matrix *table;
    struct columns output;
    float scale;
    bool takes_media;  // A negative token then names a row of the step's embeddings.
};

// The cosines, and then the sines, by which a position turns each pair of a head's dimensions.
struct rotate {
    const float *frequencies;
    struct columns output;
    float scale;
};

// output = (rms_norm(input) * weights + addend) * scale, for each `size` columns. The addend may be absent.
struct norm {
    struct columns input, addend, output;
    const float *weights;
    int size;
    float epsilon, scale;
};

// With a gate, it is activation(gate(input)) * matrix(input). Over slots, both are arrays with one for each expert.
struct product {
    const struct matrix *matrix, *gate;
    struct columns output;  // Its values are NULL for the step's logits.
};

// Several products of one input, which is first normalized if there is a norm.
struct linear {
    struct columns input;
    const float *norm;
    float epsilon;
    int product_count;
    struct product products[MAX_PRODUCTS];
    unsigned formats;  // A bit for each that occurs.
    enum layout layout;
    enum activation activation;
    float alpha, limit;  // Of CLAMPED_SILU.
    float scale;         // On each result.
    float cap;           // Unless it is 0, a result is cap * tanh(result / cap).
    bool adds;           // To what the output holds.
};

// output = activation(gates) * values. A single column of gates serves all values.
struct gate {
    struct columns gates, values, output;
    enum activation activation;
    bool adds;
};

// CACHE writes the keys and values, and ATTEND reads them.
struct attention {
    struct columns queries, keys, values, output;
    struct columns rotations;                         // With a count of 0, nothing turns.
    const float *query_norm, *key_norm, *value_norm;  // Each may be NULL.
    const float *sinks;                               // A score for each head that has no value; or NULL.
    size_t cache_offset;                              // Of its first head, in a block.
    int heads, kv_heads, head_size;
    int window;  // How many positions a query sees, its own included; 0 for all.
    float epsilon, scale;
    float position_beta;  // Scores grow by this times log(1 + position / position_period).
    int position_period;
    bool has_gates;  // Each head's query is followed by the gates of its result.
};

// ROUTE gives each row a slot at each of its best experts, and COMBINE sums the slots' results by weight.
struct routing {
    struct columns scores, results, output;
    const float *expert_scales;  // Or NULL.
    int choices;
    float scale;
    bool renormalizes;  // The chosen experts' weights add up to 1.
    bool adds;
};

// A causal convolution of each column by itself, and then SiLU, in place.
struct convolution {
    struct columns values;
    const float *weights;  // [width][column]
    size_t state_offset;   // The state is the last inputs: [width - 1][column].
    int width;
};

// The gated delta rule. Queries and keys are normalized already.
struct delta_rule {
    struct columns queries, keys, values, betas, decays, output;
    const float *decay_rates, *decay_biases;
    size_t state_offset;  // The state is [head][value_size / BLOCK][key_size][BLOCK].
    int key_heads, heads, key_size, value_size;
};

// Drops the rows that get no logits, from the step and from these buffers. They have left all that is needed of them.
struct keep_outputs {
    const struct columns *buffers;
    int count;
};

enum kind { EMBED, ROTATE, NORM, LINEAR, GATE, CACHE, ATTEND, ROUTE, COMBINE, CONVOLVE, DELTA_RULE, KEEP_OUTPUTS };

struct operation {
    enum kind kind;
    const void *arguments;
};

struct program {
    const struct operation *operations;
    int count;
};

// The most that any program of a model needs.
struct sizes {
    int rows, slots, inputs, heads, vocabulary;
    int block_count, state_count;
    size_t block_stride;  // In 16-bit values.
    size_t state_stride;  // In floats.
    bool has_fixed_cache;
};
