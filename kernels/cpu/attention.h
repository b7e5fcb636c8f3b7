// What attention's forward and backward passes share.
#pragma once

#include "kernels/cpu/tile.h"
#include "kernels/segments.h"

// Key tiles start at multiples of KEY_TILE in a sequence, and masked keys add exact zeros. So a query has the same
// bits in training, prefill and decode.
enum { KEY_TILE = 128, QUERY_BLOCK = 768 };

// One head of `count` of the segment's keys, from key number `first`.
static inline lines key_lines(const attention_inputs *in, tensor t, const segment *part, int64_t batch, int64_t head,
                              int64_t first, int64_t count) {
    int64_t start = part->first_key + first;
    const int32_t *index = in->key_rows ? (const int32_t *)in->key_rows->data + start : NULL;
    const void *data = element_address(t, head_offset(t, batch, index ? 0 : start, head));
    return (lines){data, t->dtype, t->strides[1], count, last_size(t), index};
}

static inline float *float_row(matrix m, int64_t row) {
    return (float *)m.data + row * m.stride;
}

static inline void clear_rows(matrix m, int64_t rows) {
    memset(m.data, 0, (size_t)(rows * m.stride * dtype_size(m.dtype)));
}

static inline void store_row(tensor t, int64_t offset, const float *row, float factor) {
    for (int64_t d = 0; d < last_size(t); d += LANES)
        vec_store(t, offset + d, last_size(t) - d, vec_read(row + d) * factor);
}
