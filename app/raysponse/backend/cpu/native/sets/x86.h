// Vector arithmetic on AVX2 and AVX-512. A file that includes this first defines TARGET, LANES, TILE_ROWS and
// INTRINSIC.
#pragma once

#include <immintrin.h>

#include "vector.h"

#if LANES == 8
typedef __m256i packed;
#else
typedef __m512i packed;
#endif

INLINE vector load(const void *from) { return INTRINSIC(loadu_ps)(from); }
INLINE void store(float *to, vector x) { INTRINSIC(storeu_ps)(to, x); }
INLINE vector broadcast(float x) { return INTRINSIC(set1_ps)(x); }
INLINE vector multiply_add(vector a, vector b, vector c) { return INTRINSIC(fmadd_ps)(a, b, c); }

// Both give `b` if either is NaN.
INLINE vector minimum(vector a, vector b) { return INTRINSIC(min_ps)(a, b); }
INLINE vector maximum(vector a, vector b) { return INTRINSIC(max_ps)(a, b); }

INLINE float lane_sum(vector x) {
    __m128 quarters[LANES / 4];
    memcpy(quarters, &x, sizeof x);
    __m128 sum = quarters[0];
    for (int index = 1; index < LANES / 4; index++) sum += quarters[index];
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

INLINE float lane_maximum(vector x) {
    __m128 quarters[LANES / 4];
    memcpy(quarters, &x, sizeof x);
    __m128 top = quarters[0];
    for (int index = 1; index < LANES / 4; index++) top = _mm_max_ps(top, quarters[index]);
    top = _mm_max_ps(top, _mm_movehl_ps(top, top));
    return _mm_max_ss(top, _mm_movehdup_ps(top))[0];
}

// Conversions. Those that narrow round to the nearest, and ties to even.

INLINE vector load_float16(const float16 *from) {
#if LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
#else
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
#endif
}

INLINE vector load_int8_as_floats(const int8_t *from) {
#if LANES == 8
    return to_floats((integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
#else
    return to_floats((integers)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)));
#endif
}

INLINE void store_bfloat16(bfloat16 *to, vector x) {
#ifdef MULTIPLIES_BFLOAT16
    __m256bh rounded = _mm512_cvtneps_pbh(x);
#else
    typedef bfloat16 halves __attribute__((vector_size(2 * LANES)));
    halves rounded = __builtin_convertvector(((bits)x + 0x7fff + ((bits)x >> 16 & 1)) >> 16, halves);
#endif
    memcpy(to, &rounded, sizeof rounded);
}

INLINE void store_int16(int16_t *to, vector left, vector right) {
    typedef int64_t quads __attribute__((vector_size(4 * LANES)));
    quads mixed = (quads)INTRINSIC(packs_epi32)(INTRINSIC(cvtps_epi32)(left), INTRINSIC(cvtps_epi32)(right));
#if LANES == 8
    store((float *)to, (vector)__builtin_shufflevector(mixed, mixed, 0, 2, 1, 3));
#else
    store((float *)to, (vector)__builtin_shufflevector(mixed, mixed, 0, 2, 4, 6, 1, 3, 5, 7));
#endif
}

INLINE void store_int8(int8_t *to, vector x) {
    packed rounded = INTRINSIC(cvtps_epi32)(x);
#if LANES == 8
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(words, words));
#else
    _mm_storeu_si128((void *)to, _mm512_cvtsepi32_epi8(rounded));
#endif
}

// The same four bytes in every lane.
INLINE integers broadcast_bytes(const void *from) {
    float lane;
    memcpy(&lane, from, sizeof lane);
    return (integers)broadcast(lane);
}

// Products of 16-bit integers, of which a lane holds a pair.

INLINE integers load_int8_as_pairs(const void *from) {
#if LANES == 8
    return (integers)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#else
    return (integers)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
#endif
}

// Adds both products of each pair to its lane of `sums`.
INLINE integers multiply_add_pairs(integers a, integers b, integers sums) {
#if defined(HAS_VNNI)
    return (integers)_mm512_dpwssd_epi32((packed)sums, (packed)a, (packed)b);
#elif LANES == 16
    return sums + (integers)_mm512_madd_epi16((packed)a, (packed)b);
#else
    integers products;  // Given intrinsics, the compiler reorders the sums and runs out of registers.
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
    return sums;
#endif
}

// Products of bytes, of which a lane holds four: unsigned codes times signed inputs.

#ifdef HAS_VNNI

#define MULTIPLIES_BYTES true

INLINE integers multiply_add_bytes(integers codes, integers inputs, integers partial) {
    return (integers)_mm512_dpbusd_epi32((packed)partial, (packed)codes, (packed)inputs);
}

INLINE integers complete_sums(integers partial) { return partial; }

INLINE int32_t partial_sum(int first_pair, int second_pair) { return first_pair + second_pair; }

#else

// A partial sum is two of 16 bits, one for each pair of bytes. They wrap around, and two 8-bit codes would saturate
// one.
#define MULTIPLIES_BYTES false

INLINE integers multiply_add_bytes(integers codes, integers inputs, integers partial) {
    packed products = INTRINSIC(maddubs_epi16)((packed)codes, (packed)inputs);
    if (__builtin_constant_p(partial[0]) && !partial[0]) return (integers)products;
    __asm__("vpaddw %1, %0, %0" : "+v"(partial) : "v"(products));  // As with pairs, this keeps the order.
    return partial;
}

INLINE integers complete_sums(integers partial) {
    return (integers)INTRINSIC(madd_epi16)((packed)partial, INTRINSIC(set1_epi16)(1));
}

INLINE int32_t partial_sum(int first_pair, int second_pair) {
    return (uint16_t)first_pair | (uint32_t)second_pair << 16;
}

#endif

// Each byte, which is below 16, picks one of the table's.
INLINE integers look_up_bytes(const uint8_t table[16], integers indices) {
#if LANES == 8
    packed repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
#else
    packed repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
#endif
    return (integers)INTRINSIC(shuffle_epi8)(repeated, (packed)indices);
}
