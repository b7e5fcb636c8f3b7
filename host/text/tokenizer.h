// What a tokenizer holds. tokenizer.c builds it, and tokenizer_encode.c runs a text through it.
#pragma once

#include "ffi/tokenizer.h"
#include "host/text/added_tokens.h"
#include "host/text/bpe.h"
#include "host/text/normalizer.h"
#include "host/text/split.h"

enum { MEBIBYTE = 1 << 20, STAGE_LIMIT = 32 };

// A stage of the pre-tokenizer: a Split, or a Metaspace if the pattern has no code.
typedef struct {
    split_pattern pattern;
    int32_t replacement;
    int prepend_scheme; // RILLE_PREPEND_*
} tokenizer_stage;

struct rille_tokenizer {
    char *outline;
    bpe_model model;
    added_tokens raw_tokens, normalized_tokens;
    size_t added_bytes;
    normalizer normalizer;
    normalizer_scratch token_scratch; // for the names of added tokens
    tokenizer_stage stages[STAGE_LIMIT];
    int stage_count;
    text_buffer result;
};

// Fails unless the text is valid UTF-8 and within the limit on size.
int tokenizer_check_text(rille_host *host, text_span text);
