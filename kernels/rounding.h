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

// Adds 16 random bits below bf16's last, and truncates. The result is a bf16, held in an f32.
PORTABLE float round_stochastically(float value, uint32_t counter) {
    uint32_t bits, noise = (counter ^ counter >> 16) * MIX_FIRST;
    noise = (noise ^ noise >> 13) * MIX_SECOND >> 16;
    memcpy(&bits, &value, sizeof bits);
    bits += fabsf(value) < BF16_MAX ? noise : 0;
    return isnan(value) ? value : bf16_to_float((uint16_t)(bits >> 16));
}
