// Exponentials, activations and norms of vectors.
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f

// For x up to 127, within 6e-5. It is exactly 1 at 0, and exactly 0 from -127 down.
INLINE vector power_of_two(vector x) {
    const float rounder = 0x1.8p23f + 127;  // Adding this leaves the nearest integer, biased, in the lowest bits.
    x = maximum(broadcast(-127), x);
    vector shifted = x + rounder;
    vector fraction = x - (shifted - rounder);
    vector series = multiply_add(broadcast(0.00961813f), fraction, broadcast(0.05550411f));
    series = multiply_add(series, fraction, broadcast(0.24022651f));
    series = multiply_add(series, fraction, broadcast(0.69314718f));
    series = multiply_add(series, fraction, broadcast(1));
    return series * (vector)((bits)shifted << 23);
}

// factor * sigmoid(x)
INLINE vector times_sigmoid(vector factor, vector x) {
    return factor / (1 + power_of_two(minimum(broadcast(127), x * -LOG2_E)));
}

// CLAMPED_SILU has parameters, so it is not here.
INLINE vector activate(enum activation activation, vector x) {
    if (activation == SIGMOID) return times_sigmoid(broadcast(1), x);
    if (activation == GELU_TANH) return times_sigmoid(x, x * (1.59576912f + 0.07135482f * x * x));
    return times_sigmoid(x, x);
}

// cap * tanh(x / cap)
INLINE vector soft_cap(vector x, float cap) { return times_sigmoid(broadcast(2 * cap), x * (2 / cap)) - cap; }

// Only the first `size` values count; any after them, up to a whole block, are zeros.
INLINE float inverse_root_mean_square(const float *values, int size, float epsilon) {
    vector left = broadcast(0), right = left;
    for (int index = 0; index < size; index += SIDE) {
        left = multiply_add(load(values + index), load(values + index), left);
        right = multiply_add(load(values + index + LANES), load(values + index + LANES), right);
    }
    return 1 / sqrtf(lane_sum(left + right) / size + epsilon);
}
