// Packs whole panels of weights at load, into the layouts of program.h. Every weight must be finite.
#pragma once

#include "program.h"

// `outputs` is a multiple of `side`, and `inputs` of BLOCK.
struct chunk {
    const void *weights;  // [output][input]
    int outputs, inputs, side;
    uint32_t *planes;  // [PLANES][panel]...
    float *scales;     // [output][group][scale, and any offset]
    int8_t *fine;      // [output][block][2], for CODES4.
};

// From bfloat16 to BFLOAT16, which has one plane and no scales.
void pack_bfloat16(const struct chunk *chunk);

// From bfloat16 to INT16. Each scale is a power of two, so all but the smallest weights stay exact.
void pack_int16(const struct chunk *chunk);

// From float32 to CODES4 with offsets. A block's extremes lie a quarter of a step outside its levels, which costs less
// than a coarser step does.
void pack_4_bits(const struct chunk *chunk);
