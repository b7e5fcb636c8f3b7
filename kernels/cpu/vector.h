// Vector operations for any ISA. A short last vector goes through the same arithmetic as a full one, so an
// element's result never depends on its place in a tensor.
#pragma once

#include "kernels/element.h"

#define QUOTED(text) #text
// clang-format off
#define ISA_HEADER(name) QUOTED(kernels/cpu/isa/name.h) // NOLINT(bugprone-macro-parentheses): a path
// clang-format on
#include ISA_HEADER(RILLE_ISA)

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// Subtracting +0 keeps every value as it is, -0 included, and compiles to a bare broadcast.
static inline vec vec_of(float value) {
    return value - (vec){0};
}

static inline vec_mask vec_is_nan(vec value) {
    return value != value; // NOLINT(misc-redundant-expression): only NaN differs from itself
}

// Set in the lanes below `count`.
static inline vec_mask vec_first(int64_t count) {
    vec_mask lane = {0};
    for (int i = 0; i < LANES; i++)
        lane[i] = i;
    return lane < (int32_t)min_i64(count, LANES);
}

// Less than a vector; the other bytes are 0. Without masks, the processor has to wait for a copy of them.
ALWAYS_INLINE vec vec_read_bytes(const void *from, int64_t bytes) {
#ifdef __AVX512BW__
    return (vec)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, from);
#else
    vec value = {0};
    memcpy(&value, from, (size_t)bytes);
    return value;
#endif
}

ALWAYS_INLINE void vec_write_bytes(void *to, int64_t bytes, vec value) {
#ifdef __AVX512BW__
    _mm512_mask_storeu_epi8(to, (UINT64_C(1) << bytes) - 1, (__m512i)value);
#else
    memcpy(to, &value, (size_t)bytes);
#endif
}

// Loads `count` (at most LANES) floating elements from data[offset]; the other lanes are 0.
ALWAYS_INLINE vec vec_load_as(rille_dtype dtype, const void *data, int64_t offset, int64_t count) {
    const int64_t size = dtype == RILLE_BF16 ? 2 : 4;
    const char *from = (const char *)data + offset * size;
    vec value;
    if (__builtin_expect(count < LANES, 0)) {
        value = vec_read_bytes(from, max_i64(count, 0) * size);
        return dtype == RILLE_BF16 ? (vec)(vec_widen((const uint16_t *)&value) << 16) : value;
    }
    if (dtype == RILLE_BF16)
        return (vec)(vec_widen((const uint16_t *)from) << 16);
    memcpy(&value, from, sizeof value);
    return value;
}

ALWAYS_INLINE void vec_store_as(rille_dtype dtype, void *data, int64_t offset, int64_t count, vec value) {
    const int64_t size = dtype == RILLE_BF16 ? 2 : 4;
    char *to = (char *)data + offset * size;
    vec_bits bits = (vec_bits)vec_select(vec_is_nan(value), vec_of(NAN), value);
    bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (__builtin_expect(count < LANES, 0)) {
        if (dtype == RILLE_BF16)
            vec_narrow((uint16_t *)&value, bits);
        vec_write_bytes(to, max_i64(count, 0) * size, value);
    } else if (dtype == RILLE_BF16) {
        vec_narrow((uint16_t *)to, bits);
    } else {
        memcpy(to, &value, sizeof value);
    }
}

ALWAYS_INLINE vec vec_load(tensor t, int64_t offset, int64_t count) {
    return vec_load_as(t->dtype, t->data, offset, count);
}

ALWAYS_INLINE void vec_store(tensor t, int64_t offset, int64_t count, vec value) {
    vec_store_as(t->dtype, t->data, offset, count, value);
}

// A whole vector of 32-bit words, in scratch memory that is padded for it.
ALWAYS_INLINE vec vec_read(const void *from) {
    return vec_load_as(RILLE_F32, from, 0, LANES);
}

ALWAYS_INLINE void vec_write(void *to, vec value) {
    vec_store_as(RILLE_F32, to, 0, LANES, value);
}

// A whole vector, as an operand or a result of a product: where products flush subnormal bf16 values, so does this.
ALWAYS_INLINE void vec_write_as(rille_dtype dtype, void *data, int64_t offset, vec value) {
#ifdef HAS_PAIR_DOT
    if (dtype == RILLE_BF16) {
        vec_round_to_bf16((uint16_t *)data + offset, value);
        return;
    }
#endif
    vec_store_as(dtype, data, offset, LANES, value);
}

// The same for the first `count` lanes.
ALWAYS_INLINE void vec_write_some(rille_dtype dtype, void *data, int64_t offset, int64_t count, vec value) {
    if (count >= LANES) {
        vec_write_as(dtype, data, offset, value);
        return;
    }
    vec rounded = {0};
    vec_write_as(dtype, &rounded, 0, value);
    vec_write_bytes((char *)data + offset * dtype_size(dtype), count * dtype_size(dtype), rounded);
}

// Sums and maxima across lanes go by way of four lanes, which every ISA can take out of a register at once.
typedef float vec_quad __attribute__((vector_size(16)));
typedef int32_t quad_mask __attribute__((vector_size(16)));
typedef union {
    vec whole;
    vec_quad quads[LANES / 4];
} vec_parts;

static inline float vec_sum(vec value) {
    vec_parts parts = {value};
    UNROLLED for (int half = LANES / 8; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) {
            parts.quads[i] += parts.quads[i + half];
        }
    }
    vec_quad last = parts.quads[0];
    return (last[0] + last[2]) + (last[1] + last[3]);
}

static inline float larger(float a, float b) {
    return a > b ? a : b;
}

static inline float vec_largest(vec value) {
    vec_parts parts = {value};
    vec_quad last = parts.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) {
        quad_mask is_larger = parts.quads[i] > last;
        last = (vec_quad)((is_larger & (quad_mask)parts.quads[i]) | (~is_larger & (quad_mask)last));
    }
    return larger(larger(last[3], last[1]), larger(last[2], last[0]));
}

// vec_exp without its guard against overflow, which a softmax does not need.
ALWAYS_INLINE vec vec_exp_of_negative(vec x) {
    vec_mask underflows = x < -86.5F;
    // x = n ln 2 + r. Adding 1.5 · 2^23 rounds n to an integer and leaves it in the low bits.
    const vec rounder = vec_of(0x1.8p23F);
    vec shifted = vec_fma(x, vec_of((float)M_LOG2E), rounder), n = shifted - rounder;
    vec r = vec_fma(n, vec_of(-0x1.62e4p-1F), x);
    r = vec_fma(n, vec_of((float)(0x1.62e4p-1 - M_LN2)), r);
    // The Taylor series of 2 e^r, times 2^(n - 1), which unlike 2^n is finite for every finite result.
    vec series = vec_of(2.0F / 5040);
    series = vec_fma(series, r, vec_of(2.0F / 720));
    series = vec_fma(series, r, vec_of(2.0F / 120));
    series = vec_fma(series, r, vec_of(2.0F / 24));
    series = vec_fma(series, r, vec_of(2.0F / 6));
    series = vec_fma(series, r, vec_of(1));
    series = vec_fma(series, r, vec_of(2));
    series = vec_fma(series, r, vec_of(2));
    vec power = (vec)(((vec_bits)shifted + 126) << 23);
    return vec_select(underflows, vec_of(0), series * power);
}

// Within 2 ulp. exp(0) is exactly 1, and results below 3e-38 are 0.
ALWAYS_INLINE vec vec_exp(vec x) {
    return vec_exp_of_negative(-vec_max(vec_of(-89.0F), -x));
}

ALWAYS_INLINE vec vec_sigmoid(vec x) {
    return 1 / (1 + vec_exp(-x));
}
