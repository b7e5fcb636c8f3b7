// The vector types, once an ISA header has set LANES. Arithmetic and comparisons on them are the compiler's.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t vec_bits __attribute__((vector_size(LANES * 4)));
typedef int32_t vec_mask __attribute__((vector_size(LANES * 4)));

static inline vec vec_select(vec_mask mask, vec if_set, vec otherwise) {
    return (vec)((mask & (vec_mask)if_set) | (~mask & (vec_mask)otherwise));
}
