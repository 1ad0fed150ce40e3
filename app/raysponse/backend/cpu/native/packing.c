#include "packing.h"

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#define VECTORIZED __attribute__((target("avx2")))  // The kernels need it too.
#else
#define VECTORIZED
#endif

#define TINY 0x1p-100f
#define WEIGHT_LENGTH 65500  // Times ACTIVATION_LENGTH in products/fixed.h, and rounded, it is below 2**31.
#define GROUP_BLOCKS (GROUP / BLOCK)
#define ROUNDER 0x1.8p23f  // Adding it leaves the nearest integer in the low bits.

static inline float as_float(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
static inline int32_t as_bits(float value) { return (union { float value; int32_t bits; }){value}.bits; }
static inline float larger(float one, float other) { return one > other ? one : other; }

// Turns a float's bits into an integer that sorts as the float does, and back. Compilers vectorize only their maxima.
static inline int32_t sortable(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

// A cache line of a row at a time: rows often lie a multiple of 4 KB apart, and would evict each other.
void pack_bfloat16(const struct chunk *chunk) {
    size_t side = chunk->side, pairs = chunk->inputs / 2;
    for (size_t top = 0; top < (size_t)chunk->outputs; top += side)
        for (size_t first = 0; first < pairs; first += BLOCK / 2)
            for (size_t row = 0; row < side; row++) {
                const uint32_t *source = (const uint32_t *)chunk->weights + (top + row) * pairs + first;
                uint32_t *target = chunk->planes + top * pairs + first * side + row;
                for (int pair = 0; pair < BLOCK / 2; pair++) target[pair * side] = source[pair];
            }
}

VECTORIZED static inline float int16_scale(const bfloat16 *weights, int count) {
    uint16_t peak = 0;
    for (int index = 0; index < count; index++) {
        uint16_t size = weights[index] & INT16_MAX;
        peak = size > peak ? size : peak;
    }
    float squares[BLOCK] = {0};
    for (int first = 0; first < count; first += BLOCK)
        for (int lane = 0; lane < BLOCK; lane++) {
            float weight = as_float((uint32_t)weights[first + lane] << 16);
            squares[lane] += weight * weight;
        }
    for (int half = BLOCK / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) squares[lane] += squares[lane + half];
    float least = larger(as_float((uint32_t)peak << 16) / INT16_MAX, sqrtf(squares[0]) / WEIGHT_LENGTH);
    return as_float((as_bits(larger(least, TINY)) + 0x7FFFFF) & 0x7F800000);  // Up to a power of two.
}

VECTORIZED void pack_int16(const struct chunk *chunk) {
    int side = chunk->side, inputs = chunk->inputs;
    int groups = (inputs + GROUP - 1) / GROUP;
    int own_pairs = side / 2 / PLANES;  // Of a brick, in each plane.
    size_t panel_size = (size_t)side * inputs / 2 / PLANES;
    size_t plane_size = panel_size * (chunk->outputs / side);
    for (int panel = 0; panel < chunk->outputs / side; panel++)
        for (int group = 0; group < groups; group++) {
            int first = group * GROUP;
            int count = inputs - first < GROUP ? inputs - first : GROUP;
            uint32_t pairs[side][GROUP / 2];
            for (int row = 0; row < side; row++) {
                size_t output = (size_t)panel * side + row;
                const bfloat16 *weights = (const bfloat16 *)chunk->weights + output * inputs + first;
                float scale = int16_scale(weights, count);
                float factor = 1 / scale;
                chunk->scales[output * groups + group] = scale;
                uint16_t *values = (uint16_t *)pairs[row];
                for (int index = 0; index < count; index++)
                    values[index] = as_bits(as_float((uint32_t)weights[index] << 16) * factor + ROUNDER);
            }
            uint32_t *brick = chunk->planes + panel * panel_size + first / side * own_pairs * side;
            for (int pair = 0; pair < count / 2; brick += own_pairs * side)
                for (int plane = 0; plane < PLANES; plane++)
                    for (int own = 0; own < own_pairs; own++, pair++) {
                        uint32_t *target = brick + plane * plane_size + own * side;
                        for (int row = 0; row < side; row++) target[row] = pairs[row][pair];
                    }
        }
}

// Rounds each factor to a byte, stored at every second place of `fine`, times the scale that it returns.
VECTORIZED static inline float two_levels(float *factors, int count, int8_t *fine) {
    float peak = 0;
    for (int block = 0; block < count; block++) peak = larger(peak, fabsf(factors[block]));
    float scale = larger(peak / INT8_MAX, TINY);
    for (int block = 0; block < count; block++) {
        float rounded = rintf(factors[block] / scale);
        fine[2 * block] = rounded;
        factors[block] = rounded * scale;
    }
    return scale;
}

VECTORIZED static inline void round_block(const float *weights, float base, float step, uint32_t words[PLANES]) {
    int32_t codes[BLOCK];
    float divisor = larger(step, TINY);
    for (int index = 0; index < BLOCK; index++) {
        int32_t bits = as_bits((weights[index] - base) / divisor + 0.5f);
        bits = bits < 0 ? 0 : bits;
        codes[index] = as_float(bits > as_bits(15) ? as_bits(15) : bits);
    }
    uint8_t bytes[BLOCK / 2];
    for (int index = 0; index < BLOCK / 2; index++) bytes[index] = codes[index] | codes[index + BLOCK / 2] << 4;
    memcpy(words, bytes, sizeof(bytes));
}

VECTORIZED void pack_4_bits(const struct chunk *chunk) {
    int side = chunk->side, blocks = chunk->inputs / BLOCK;
    int groups = (blocks + GROUP_BLOCKS - 1) / GROUP_BLOCKS;
    size_t plane_size = (size_t)chunk->outputs * blocks;
    for (size_t output = 0; output < (size_t)chunk->outputs; output++)
        for (int group = 0; group < groups; group++) {
            int first = group * GROUP_BLOCKS;
            int count = blocks - first < GROUP_BLOCKS ? blocks - first : GROUP_BLOCKS;
            const float *weights = (const float *)chunk->weights + (output * blocks + first) * BLOCK;
            float steps[GROUP_BLOCKS], bases[GROUP_BLOCKS];
            for (int block = 0; block < count; block++) {
                int32_t least = INT32_MAX, most = INT32_MIN;
#pragma GCC unroll 1  // Unrolled first, it would not be vectorized.
                for (int index = 0; index < BLOCK; index++) {
                    int32_t key = sortable(as_bits(weights[block * BLOCK + index]));
                    least = key < least ? key : least;
                    most = key > most ? key : most;
                }
                float low = as_float(sortable(least)), high = as_float(sortable(most));
                steps[block] = (high - low) / 15.5f;
                bases[block] = high + low;
            }
            float *scales = chunk->scales + 2 * (output * groups + group);
            int8_t *fine = chunk->fine + 2 * (output * blocks + first);
            scales[0] = two_levels(steps, count, fine);
            for (int block = 0; block < count; block++) bases[block] = (bases[block] - 15 * steps[block]) / 2;
            scales[1] = two_levels(bases, count, fine + 1);
            uint32_t *target = chunk->planes + (output / side * blocks + first) * side + output % side;
            for (int block = 0; block < count; block++) {
                uint32_t words[PLANES];
                round_block(weights + block * BLOCK, bases[block], steps[block], words);
                for (int plane = 0; plane < PLANES; plane++) target[plane * plane_size + block * side] = words[plane];
            }
        }
}
