// Vector arithmetic on NEON. Each function does what the one of that name in x86.h does.
#pragma once

#include <arm_neon.h>

#include "vector.h"

INLINE vector load(const void *from) { return (vector)vld1q_u8(from); }
INLINE void store(float *to, vector x) { vst1q_f32(to, (float32x4_t)x); }
INLINE vector broadcast(float x) { return (vector)vdupq_n_f32(x); }

INLINE vector multiply_add(vector a, vector b, vector c) {
    return (vector)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vector choose(integers mask, vector a, vector b) {
    return (vector)vbslq_f32((uint32x4_t)mask, (float32x4_t)a, (float32x4_t)b);
}

// Both give `b` if either is NaN, which none of NEON's own instructions does.
INLINE vector minimum(vector a, vector b) { return choose(a < b, a, b); }
INLINE vector maximum(vector a, vector b) { return choose(a > b, a, b); }

INLINE float lane_sum(vector x) { return vaddvq_f32((float32x4_t)x); }
INLINE float lane_maximum(vector x) { return vmaxvq_f32((float32x4_t)x); }

// The same four bytes in every lane.
INLINE integers broadcast_bytes(const void *from) {
    int32_t lane;
    memcpy(&lane, from, sizeof lane);
    return (integers)vdupq_n_s32(lane);
}

// Conversions. Those that narrow round to the nearest, and ties to even.

INLINE vector load_float16(const float16 *from) { return (vector)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

INLINE vector load_int8_as_floats(const int8_t *from) {
    int16x8_t words = vmovl_s8(vget_low_s8((int8x16_t)broadcast_bytes(from)));
    return to_floats((integers)vmovl_s16(vget_low_s16(words)));
}

INLINE void store_bfloat16(bfloat16 *to, vector x) {
    vst1_u16(to, vshrn_n_u32((uint32x4_t)((bits)x + 0x7fff + ((bits)x >> 16 & 1)), 16));
}

INLINE int16x4_t to_words(vector x) { return vqmovn_s32(vcvtnq_s32_f32((float32x4_t)x)); }

INLINE void store_int16(int16_t *to, vector left, vector right) {
    vst1q_s16(to, vcombine_s16(to_words(left), to_words(right)));
}

INLINE void store_int8(int8_t *to, vector x) {
    int8x8_t bytes = vqmovn_s16(vcombine_s16(to_words(x), to_words(x)));
    memcpy(to, &bytes, LANES);
}

// Products of 16-bit integers, of which a lane holds a pair.

INLINE integers load_int8_as_pairs(const void *from) { return (integers)vmovl_s8(vld1_s8(from)); }

// `b` must have the same pair in every lane. All rows share the work of splitting `a`, so this costs what floats do.
INLINE integers multiply_add_pairs(integers a, integers b, integers sums) {
    int16x4_t pair = vget_low_s16((int16x8_t)b);
    int32x4_t with_firsts = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)a), pair, 0);
    return (integers)vmlal_lane_s16(with_firsts, vshrn_n_s32((int32x4_t)a, 16), pair, 1);
}

// Products of bytes, of which a lane holds four. The codes are signed here, like the inputs.

#define MULTIPLIES_BYTES true
#define HAS_SIGNED_CODES

INLINE integers multiply_add_bytes(integers codes, integers inputs, integers partial) {
    // Before clang 16, the intrinsic exists only if the whole file is compiled for dot products.
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(codes), "w"(inputs));
    return partial;
}

INLINE integers complete_sums(integers partial) { return partial; }

INLINE int32_t partial_sum(int first_pair, int second_pair) { return first_pair + second_pair; }

// Each byte, which is below 16, picks one of the table's.
INLINE integers look_up_bytes(const uint8_t table[16], integers indices) {
    return (integers)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}
