// The "normalizer" of tokenizer.json: steps that rewrite a text before it is cut into words.
#pragma once

#include "host/text/span.h"

enum { NORMALIZER_LIMIT = 32 };

typedef struct {
    int kind;         // RILLE_NORMALIZE_*
    int32_t from, to; // code points
} normalizer_step;

// Zeroed, it changes nothing.
typedef struct {
    normalizer_step steps[NORMALIZER_LIMIT];
    int count;
} normalizer;

// Room for the steps to write in by turns. Zeroed, it is empty.
typedef struct {
    text_buffer buffers[2];
} normalizer_scratch;

// Points `text`, which is valid UTF-8, at its normalized form; that may lie in `scratch`. Nothing is prepended to a
// text that `continues` another. False if memory has run out.
bool normalizer_apply(text_span *text, const normalizer *steps, bool continues, normalizer_scratch *scratch);
void normalizer_scratch_free(normalizer_scratch *scratch);

// Appends valid UTF-8 with one character in the place of another. False if memory has run out.
bool normalizer_replace(text_buffer *result, text_span text, int32_t from, int32_t to);
