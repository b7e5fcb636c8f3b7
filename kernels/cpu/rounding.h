// kernels/rounding.h on vectors.
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/rounding.h"

// The elements that a thread takes at once.
enum { ROUNDING_BLOCK = 1024 };

// Up to LANES elements that are neighbours in the whole weight too, and their noise.
typedef struct {
    int64_t first, count;
    vec_bits noise;
} stretch;

// A thread's way through a block. It counts its way through the runs, since division is slow.
typedef struct {
    const rounding_keys *keys;
    int64_t next, end, left_in_run;
    uint32_t counter;
} rounding_walk;

static inline rounding_walk walk_block(const rounding_keys *keys, int64_t first, int64_t count) {
    int64_t end = min_i64(first + ROUNDING_BLOCK, count);
    return (rounding_walk){keys, first, end, left_in_run(keys, first), rounding_counter(keys, first)};
}

ALWAYS_INLINE stretch take_stretch(rounding_walk *walk) {
    stretch s = {walk->next, min_i64(LANES, min_i64(walk->end - walk->next, walk->left_in_run)), {0}};
    for (int lane = 0; lane < LANES; lane++)
        s.noise[lane] = (uint32_t)lane;
    s.noise += walk->counter;
    s.noise = (s.noise ^ s.noise >> 16) * MIX_FIRST;
    s.noise = (s.noise ^ s.noise >> 13) * MIX_SECOND >> 16;
    walk->next += s.count;
    walk->counter += (uint32_t)s.count;
    walk->left_in_run -= s.count;
    if (walk->left_in_run == 0) {
        walk->counter += (uint32_t)walk->keys->gap;
        walk->left_in_run = walk->keys->run;
    }
    return s;
}

// Each lane is below 2^16.
ALWAYS_INLINE void store_halves(uint16_t *to, int64_t count, vec_bits halves) {
    vec narrow = {0};
    vec_narrow(count == LANES ? to : (uint16_t *)&narrow, halves);
    if (count < LANES)
        vec_write_bytes(to, 2 * count, narrow);
}

// As split_master. `remainders` may be NULL.
ALWAYS_INLINE void store_master(uint16_t *weights, uint16_t *remainders, stretch s, vec value) {
    vec_bits is_rounded = (vec_bits)((vec)((vec_bits)value & INT32_MAX) < BF16_MAX);
    vec_bits bits = (vec_bits)vec_select(vec_is_nan(value), vec_of(NAN), value);
    store_halves(weights + s.first, s.count, (bits + (s.noise & is_rounded)) >> 16);
    if (remainders)
        store_halves(remainders + s.first, s.count, bits & is_rounded & 0xffff);
}

// As joined_master.
ALWAYS_INLINE vec load_master(const uint16_t *weights, const uint16_t *remainders, stretch s) {
    vec_bits remainder = (vec_bits)vec_load_as(RILLE_BF16, remainders, s.first, s.count) >> 16;
    vec_bits weight = (vec_bits)vec_load_as(RILLE_BF16, weights, s.first, s.count);
    vec_bits carry = (remainder + s.noise) & 0x10000 & (vec_bits)((weight & INT32_MAX) != 0);
    return (vec)((weight - carry) | remainder);
}
