// The vector types, once an ISA header has set LANES. Arithmetic and comparisons on them are the compiler's.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t vec_bits __attribute__((vector_size(LANES * 4)));
typedef int32_t vec_mask __attribute__((vector_size(LANES * 4)));

// For a shuffle of bytes, in each 16.
#define TRANSPOSED_BYTES 0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703

static inline vec vec_select(vec_mask mask, vec if_set, vec otherwise) {
    return (vec)((mask & (vec_mask)if_set) | (~mask & (vec_mask)otherwise));
}
