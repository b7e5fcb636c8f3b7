// Stochastic rounding from f32 to bf16, against a threshold that is fixed for each element of a weight.
// So a weight changes only when its master crosses that threshold, and a checkpoint's f32 weights load as the very bits
// that the run had. A value that is a bf16 already stays, as do NaN and the infinities, and a finite one stays finite.
#pragma once

#include "kernels/element.h"

// The largest finite bf16.
#define BF16_MAX 0x1.fep127F

// The multipliers of MurmurHash3's finalizer. Philox would cost more than the rest of the optimizer's kernel.
#define MIX_FIRST 0x85ebca6bU
#define MIX_SECOND 0xc2b2ae35U

// The key plus the element's index in the whole weight, modulo 2^32.
PORTABLE uint32_t rounding_counter(const rounding_keys *keys, int64_t index) {
    uint64_t in_piece = (uint64_t)(keys->skipped + index);
    uint64_t gaps = keys->run ? in_piece / (uint64_t)keys->run : 0;
    return (uint32_t)((uint64_t)keys->key + in_piece + gaps * (uint64_t)keys->gap);
}

// How many elements from this one on are neighbours in the whole weight too.
PORTABLE int64_t left_in_run(const rounding_keys *keys, int64_t index) {
    return keys->run ? keys->run - (keys->skipped + index) % keys->run : INT64_MAX;
}

PORTABLE uint32_t rounding_noise(uint32_t counter) {
    uint32_t noise = (counter ^ counter >> 16) * MIX_FIRST;
    return (noise ^ noise >> 13) * MIX_SECOND >> 16;
}

// The bits of a master weight's rounding, and its own low 16 bits. With the noise, those say if it was rounded up.
typedef struct {
    uint16_t weight, remainder;
} master_parts;

// Adds 16 random bits below bf16's last, and truncates. What lies beyond BF16_MAX is lost.
PORTABLE master_parts split_master(float value, uint32_t counter) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    master_parts parts = {(uint16_t)(isnan(value) ? 0x7fc0 : bits >> 16), 0};
    if (fabsf(value) < BF16_MAX) {
        parts.weight = (uint16_t)((bits + rounding_noise(counter)) >> 16);
        parts.remainder = (uint16_t)bits;
    }
    return parts;
}

// Nothing rounds up to 0. That matters where an application has written a 0 beside an older remainder.
PORTABLE float joined_master(uint16_t weight, uint16_t remainder, uint32_t counter) {
    uint32_t carry = weight & 0x7fff ? (remainder + rounding_noise(counter)) >> 16 : 0;
    uint32_t bits = (weight - carry) << 16 | remainder;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
