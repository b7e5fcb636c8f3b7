// Reading attention's segments, for every ISA and for the GPU.
#pragma once

#include "kernels/element.h"

static inline const segment *segment_at(const attention_inputs *in, int64_t index) {
    return (const segment *)in->segments->data + index;
}

// How many of the segment's keys its query number `query` attends to.
static inline int64_t visible_keys(const attention_inputs *in, const segment *part, int64_t query) {
    return in->causal ? part->keys - part->queries + query + 1 : part->keys;
}

// How many of those lie before its sliding window.
static inline int64_t passed_keys(const attention_inputs *in, const segment *part, int64_t query) {
    return in->window ? max_i64(0, visible_keys(in, part, query) - in->window) : 0;
}

static inline int64_t key_row(const attention_inputs *in, const segment *part, int64_t key) {
    return in->key_rows ? ((const int32_t *)in->key_rows->data)[part->first_key + key] : part->first_key + key;
}

static inline int64_t heads_per_group(const attention_inputs *in) {
    return in->q->shape[2] / in->k->shape[2];
}

// Where one head of one token starts in a [B, S, H, ...] tensor.
static inline int64_t head_offset(tensor t, int64_t batch, int64_t row, int64_t head) {
    return batch * t->strides[0] + row * t->strides[1] + head * t->strides[2];
}
