// What the delta rule's forward and backward passes share.
#pragma once

#include "kernels/branches.h"
#include "kernels/cpu/cpu.h"

enum { SWEEP_ROWS = 4 };

// One head. Its state has a row for each element of a key, and all its scratch is padded with zeros to whole vectors.
typedef struct {
    const delta_inputs *in;
    int64_t number, keys, values;
    float *state, *q, *k;
} head;

static inline head take_head(arena *from, const delta_inputs *in) {
    head h = {in, 0, round_up(last_size(in->k), LANES), round_up(last_size(in->v), LANES), NULL, NULL, NULL};
    h.state = arena_take(from, h.keys * h.values * (int64_t)sizeof(float));
    h.q = arena_take(from, h.keys * (int64_t)sizeof(float));
    h.k = arena_take(from, h.keys * (int64_t)sizeof(float));
    return h;
}

// In the tensors that are [N, H, ...].
static inline int64_t token_index(const head *h, int64_t row) {
    return row * h->in->v->shape[1] + h->number;
}

static inline float *stored_state(const head *h, int64_t slot) {
    return element_address(h->in->states, slot * h->in->states->strides[0] + h->number * h->in->states->strides[1]);
}

static inline void load_state(const head *h, int64_t slot) {
    int64_t keys = slot < 0 ? 0 : last_size(h->in->k), values = last_size(h->in->v);
    const float *stored = slot < 0 ? NULL : stored_state(h, slot);
    for (int64_t i = 0; i < keys; i++) {
        for (int64_t j = 0; j < values; j += LANES)
            vec_write(h->state + i * h->values + j, vec_load_as(RILLE_F32, stored, i * values + j, values - j));
    }
    memset(h->state + keys * h->values, 0, (size_t)((h->keys - keys) * h->values) * sizeof(float));
}

static inline void load_row(float *to, tensor from, int64_t offset) {
    for (int64_t i = 0; i < last_size(from); i += LANES)
        vec_write(to + i, vec_load(from, offset + i, last_size(from) - i));
}

static inline void store_row(tensor to, int64_t index, const float *from) {
    for (int64_t i = 0; i < last_size(to); i += LANES)
        vec_store(to, index * last_size(to) + i, last_size(to) - i, vec_read(from + i));
}

typedef struct {
    float alpha, beta;
} gates;

// Also loads the row's query and key.
static inline gates load_token(const head *h, int64_t row) {
    load_row(h->q, h->in->q, delta_key_offset(h->in, row, h->number));
    load_row(h->k, h->in->k, delta_key_offset(h->in, row, h->number));
    return (gates){expf((float)get(h->in->decay, token_index(h, row))), (float)get(h->in->beta, token_index(h, row))};
}

static inline void scale_values(const head *h, float *to, const float *from, float factor) {
    for (int64_t j = 0; j < h->values; j += LANES)
        vec_write(to + j, vec_read(from + j) * factor);
}

// A state is too large for the nearest cache, so one sweep does all that it can. In this order:
enum {
    UPDATE = 1, // state = scale · state + key · valueᵀ
    RECALL = 2, // recalled = probeᵀ · state
    MATCH = 4,  // matches = state · pattern
};

typedef struct {
    float scale;
    const float *key, *value, *probe, *pattern;
    float *recalled, *matches;
} sweep_terms;

ALWAYS_INLINE void sweep(const head *h, const int steps, const sweep_terms t) {
    const int64_t keys = h->keys, values = h->values;
    float *const state = h->state;
    if (steps & RECALL)
        memset(t.recalled, 0, (size_t)values * sizeof(float));
    for (int64_t first = 0; first < keys; first += SWEEP_ROWS) {
        vec key[SWEEP_ROWS], probe[SWEEP_ROWS], matches[SWEEP_ROWS];
        UNROLLED for (int i = 0; i < SWEEP_ROWS; i++) {
            key[i] = vec_of(steps & UPDATE ? t.key[first + i] : 0);
            probe[i] = vec_of(steps & RECALL ? t.probe[first + i] : 0);
            matches[i] = vec_of(0);
        }
        for (int64_t j = 0; j < values; j += LANES) {
            vec value = steps & UPDATE ? vec_read(t.value + j) : vec_of(0);
            vec recalled = steps & RECALL ? vec_read(t.recalled + j) : vec_of(0);
            vec pattern = steps & MATCH ? vec_read(t.pattern + j) : vec_of(0);
            UNROLLED for (int i = 0; i < SWEEP_ROWS; i++) {
                float *at = state + (first + i) * values + j;
                vec element = vec_read(at);
                if (steps & UPDATE) {
                    element = vec_fma(key[i], value, element * t.scale);
                    vec_write(at, element);
                }
                recalled = vec_fma(probe[i], element, recalled);
                matches[i] = vec_fma(pattern, element, matches[i]);
            }
            if (steps & RECALL)
                vec_write(t.recalled + j, recalled);
        }
        for (int i = 0; steps & MATCH && i < SWEEP_ROWS; i++)
            t.matches[first + i] = vec_sum(matches[i]);
    }
}

// What the state, once decayed, gets wrong of the row's value.
static inline void find_error(const head *h, int64_t row, float alpha, float *error) {
    sweep(h, RECALL, (sweep_terms){.probe = h->k, .recalled = error});
    int64_t values = last_size(h->in->v);
    for (int64_t j = 0; j < values; j += LANES) {
        vec value = vec_load(h->in->v, token_index(h, row) * values + j, values - j);
        vec_write(error + j, value - vec_read(error + j) * alpha);
    }
}
