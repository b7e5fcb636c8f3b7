// Cuts text before and after every match of a regular expression.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "host/text/span.h"

typedef struct {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *context;
    int kept; // RILLE_SPLIT_*
} split_pattern;

// A walk through one valid UTF-8 text, which starts with all but the first two fields zeroed.
typedef struct {
    text_span text;
    int64_t *steps_left;           // a metered pattern takes one for each item tried and each byte passed
    size_t paid_to;                // where it last paid
    size_t taken;                  // the end of the last piece
    size_t searched;               // where the search goes on
    size_t match_start, match_end; // of the last match
} split_walk;

// On failure nothing is left to free.
int split_compile(rille_host *host, split_pattern *result, text_span source, int kept, bool is_metered);
void split_free(split_pattern *pattern);

// Sets `piece` to the next piece that is kept, which is never empty, and returns 1; at the end returns 0.
int split_next(rille_host *host, text_span *piece, split_walk *walk, split_pattern *pattern);
