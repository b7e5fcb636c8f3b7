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

// The keys of a tile that a query sees, counted from the tile's first.
typedef struct {
    int64_t first, end;
} key_range;

static inline key_range seen_in_tile(const attention_inputs *in, const segment *part, int64_t query, int64_t first_key,
                                     int64_t keys) {
    return (key_range){passed_keys(in, part, query) - first_key,
                       min_i64(keys, visible_keys(in, part, query) - first_key)};
}

// The values for the keys from number `key` on, with `fill` for those that are not seen.
ALWAYS_INLINE vec masked(vec values, key_range seen, int64_t key, float fill) {
    if (key + LANES > seen.end)
        values = vec_select(vec_first(seen.end - key), values, vec_of(fill));
    if (key < seen.first)
        values = vec_select(vec_first(seen.first - key), vec_of(fill), values);
    return values;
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
