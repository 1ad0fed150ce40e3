// The usual chain of samplers on one row of logits. It draws what backend/sampling/ would, but for rounding.
#pragma once

#include <stdint.h>

#define MAX_TOP_K 256

struct sampling {
    int top_k;
    float top_p, min_p, temperature;
    int64_t key;  // Of the noise.
};

int draw_token(const float *logits, int count, const struct sampling *sampling);
