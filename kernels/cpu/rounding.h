// kernels/rounding.h on vectors.
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/rounding.h"

// The elements that a thread takes at once. The optimizer rounds them while they are in the first-level cache.
enum { ROUNDING_BLOCK = 1024 };

// Each lane's bf16, in its low half.
ALWAYS_INLINE vec_bits vec_round_stochastically(vec value, vec_bits counters) {
    vec_bits noise = (counters ^ counters >> 16) * MIX_FIRST;
    noise = (noise ^ noise >> 13) * MIX_SECOND >> 16;
    vec magnitude = (vec)((vec_bits)value & INT32_MAX);
    vec_bits bits = (vec_bits)vec_select(vec_is_nan(value), vec_of(NAN), value);
    return (bits + (noise & (vec_bits)(magnitude < BF16_MAX))) >> 16;
}

// Rounds neighbours in the whole weight, of which the first has this counter.
ALWAYS_INLINE void round_run(uint16_t *out, const float *x, int64_t count, uint32_t counter) {
    vec_bits counters = {0};
    for (int lane = 0; lane < LANES; lane++)
        counters[lane] = (uint32_t)lane;
    counters += counter;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES, counters += LANES)
        vec_narrow(out + i, vec_round_stochastically(vec_read(x + i), counters));
    if (i < count) {
        uint16_t last[LANES];
        vec_narrow(last, vec_round_stochastically(vec_load_as(RILLE_F32, x, i, count - i), counters));
        memcpy(out + i, last, (size_t)(count - i) * sizeof *out);
    }
}

static inline void round_block(tensor out, tensor x, int64_t first, int64_t end, const rounding_keys *keys) {
    while (first < end) {
        int64_t count = min_i64(end - first, left_in_run(keys, first));
        round_run((uint16_t *)out->data + first, (const float *)x->data + first, count, rounding_counter(keys, first));
        first += count;
    }
}
