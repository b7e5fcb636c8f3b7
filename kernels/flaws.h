// What can be wrong with the contents of segments, branches and offsets. The host looks before a CPU body runs, and a
// GPU body looks itself.
#pragma once

#include "kernels/element.h"

typedef enum {
    FLAW_NONE,
    FLAW_QUERY_ORDER,
    FLAW_KEYS_OUTSIDE,
    FLAW_NO_KEY,
    FLAW_QUERIES_LEFT,
    FLAW_BRANCH_OUTSIDE,
    FLAW_OFFSET_ENDS,
    FLAW_OFFSET_ORDER,
    FLAW_NO_MAXIMUM,
    FLAW_STRAY_INDEX
} flaw;

static inline const char *flaw_text(flaw found) {
    static const char *const texts[] = {NULL,
                                        "each segment's queries must follow those of the one before",
                                        "a segment's keys lie outside the keys given",
                                        "a query has no key to attend to",
                                        "the segments must cover all queries",
                                        "a branch's rows or slots lie outside those given",
                                        "cu_seqlens must run from 0 to the number of rewards",
                                        "cu_seqlens must not decrease",
                                        NO_FINITE_MAXIMUM,
                                        "an index is out of range"};
    return texts[found];
}

typedef struct {
    const segment *parts;
    int64_t count, queries, listed_keys;
    bool causal;
} segment_list;

static inline segment_list segment_list_of(const attention_inputs *in) {
    segment_list list = {(const segment *)in->segments->data, in->segments->shape[0], in->q->shape[1],
                         in->key_rows ? in->key_rows->count : in->k->shape[1], in->causal != 0};
    return list;
}

// A segment with no flaw stays inside the tensors, whatever is wrong with the others.
PORTABLE flaw segment_flaw(const segment_list *list, int64_t index) {
    segment part = list->parts[index];
    int64_t start = index > 0 ? (int64_t)list->parts[index - 1].first_query + list->parts[index - 1].queries : 0;
    int64_t end = (int64_t)part.first_query + part.queries;
    if (part.first_query != start || part.first_query < 0 || part.queries < 0)
        return FLAW_QUERY_ORDER;
    if (part.first_key < 0 || part.keys < 0 || (int64_t)part.first_key + part.keys > list->listed_keys)
        return FLAW_KEYS_OUTSIDE;
    if (part.queries > 0 && part.keys < (list->causal ? part.queries : 1))
        return FLAW_NO_KEY;
    return end > list->queries || (index == list->count - 1 && end < list->queries) ? FLAW_QUERIES_LEFT : FLAW_NONE;
}

// A branch with no flaw stays inside the tensors.
PORTABLE flaw branch_flaw(branch b, int64_t rows, int64_t slots) {
    bool has_rows = b.first_row >= 0 && b.rows >= 0 && (int64_t)b.first_row + b.rows <= rows;
    bool has_slots = b.source >= -1 && b.source < slots && b.target >= -1 && b.target < slots;
    return has_rows && has_slots ? FLAW_NONE : FLAW_BRANCH_OUTSIDE;
}

// Of entry `index`, among the `last` + 1 offsets that cut up `total` elements.
PORTABLE flaw offset_flaw(const int32_t *offsets, int64_t index, int64_t last, int64_t total) {
    if (offsets[0] != 0 || offsets[last] != total)
        return FLAW_OFFSET_ENDS;
    return index > 0 && offsets[index] < offsets[index - 1] ? FLAW_OFFSET_ORDER : FLAW_NONE;
}
