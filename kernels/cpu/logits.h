// Rows of logits, for the log-prob, divergence and sampling kernels.
#pragma once

#include <float.h>

#include "kernels/cpu/cpu.h"

// f32 sums run over this many values at most, and then add up in double.
enum { SUM_BLOCK = 512 };

// -inf past the end of the row.
ALWAYS_INLINE vec load_logits(const float *row, int64_t at, int64_t size) {
    vec logits = vec_load_as(RILLE_F32, row, at, size - at);
    return size - at < LANES ? vec_select(vec_first(size - at), logits, vec_of(-INFINITY)) : logits;
}

// NaN if the row holds one.
static inline float largest_logit(const float *row, int64_t size) {
    vec peak = vec_of(-INFINITY);
    vec_mask unordered = {0};
    for (int64_t at = 0; at < size; at += LANES) {
        vec logits = load_logits(row, at, size);
        peak = vec_max(logits, peak);
        unordered |= vec_is_nan(logits);
    }
    return vec_sum(vec_select(unordered, vec_of(1), vec_of(0))) > 0 ? NAN : vec_largest(peak);
}

// (logits - largest) / temperature, kept finite so that its product with a probability of 0 is 0.
ALWAYS_INLINE vec scaled_logits(const float *row, int64_t at, int64_t size, float largest, float coldness) {
    return vec_max(vec_of(-FLT_MAX), (load_logits(row, at, size) - largest) * coldness);
}

static inline double row_value(tensor t, int64_t row) {
    return get(t, row * t->strides[0]);
}
