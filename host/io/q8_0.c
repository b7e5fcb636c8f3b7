#include "ffi/q8_0.h"

#include <math.h>

// The bits of the f16 that is nearest to a number of at least 0.
static unsigned f16_bits(float size) {
    enum { SUBNORMAL = -13, INFINITE = 0x7C00 };
    int exponent = SUBNORMAL;
    if (size >= 0x1p-14F)
        (void)frexpf(size, &exponent);
    // A normal number's leading one adds 1 to the exponent's field, and so does a carry.
    long bits = (exponent - SUBNORMAL) * 1024L + lrintf(ldexpf(size, 11 - exponent));
    return (unsigned)(bits < INFINITE ? bits : INFINITE);
}

static void quantize_block(uint8_t *block, const float *values) {
    float largest = 0;
    for (int i = 0; i < RILLE_Q8_0_ELEMENTS; i++)
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    float scale = largest / 127;
    float inverse = scale > 0x1p-127F ? 1 / scale : 0; // that of a smaller one may overflow
    unsigned bits = f16_bits(scale);
    block[0] = (uint8_t)bits;
    block[1] = (uint8_t)(bits >> 8);
    for (int i = 0; i < RILLE_Q8_0_ELEMENTS; i++)
        block[2 + i] = (uint8_t)(int)roundf(values[i] * inverse);
}

void rille_q8_0_quantize(uint8_t *blocks, const float *values, int64_t block_count) {
    for (int64_t i = 0; i < block_count; i++)
        quantize_block(blocks + i * RILLE_Q8_0_BYTES, values + i * RILLE_Q8_0_ELEMENTS);
}
