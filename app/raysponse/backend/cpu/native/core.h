// What a thread can tell the core that it runs on: that it is only waiting, and how to treat floats.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)

#include <immintrin.h>

#define NO_DENORMALS (_MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON)

static inline void relax(void) { _mm_pause(); }
static inline uint64_t float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }

#elif defined(__aarch64__)

#define NO_DENORMALS (1 << 24)  // FPCR.FZ

static inline void relax(void) { __asm__ volatile("yield"); }

static inline uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

#else
#error "The kernels are for x86-64 and 64-bit Arm."
#endif
