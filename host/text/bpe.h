// The "model" of tokenizer.json: it turns one word into ids by merging neighbours, lowest rank first.
#pragma once

#include <jansson.h>

#include "ffi/tokenizer.h"
#include "host/text/pair_map.h"
#include "host/text/vocabulary.h"

typedef struct {
    vocabulary vocab;
    int32_t size;          // higher ids were added later, and the model never gives them
    pair_map ranks;        // (left id, right id) -> rank
    int32_t *merged_ids;   // by rank
    int32_t byte_ids[256]; // of a byte-level model's letters, or else of byte fallback; -1 where there is none
    int32_t unknown_id;    // stands in for what has no token; with -1 that is left out
    int options;           // RILLE_BPE_*
} bpe_model;

// Fills a zeroed model, which needs bpe_free even if this fails.
int bpe_read(rille_host *host, bpe_model *model, const json_t *description);
void bpe_free(bpe_model *model);

// Completes a model that was read. The data of `unknown`, its unk_token, is NULL if it has none.
int bpe_set_options(rille_host *host, bpe_model *model, int options, text_span unknown);

// Appends the word's ids, as int32_t, in O(n log n) time. False if memory has run out.
bool bpe_encode(text_buffer *ids, const bpe_model *model, text_span word, text_buffer *scratch);
