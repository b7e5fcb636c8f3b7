// GGUF's type Q8_0: blocks of 32 weights, each an f16 scale and then 32 signed bytes.
#pragma once

#include <stdint.h>

enum { RILLE_Q8_0_ELEMENTS = 32, RILLE_Q8_0_BYTES = 34 };

// Quantizes finite values, to the same bytes as ggml's reference quantizer.
void rille_q8_0_quantize(uint8_t *blocks, const float *values, int64_t block_count);
