#include "host/text/normalizer.h"

#include "ffi/tokenizer.h"
#include "host/text/nfc.h"

bool normalizer_replace(text_buffer *result, text_span text, int32_t from, int32_t to) {
    size_t taken = 0;
    for (size_t offset = 0; offset < text.size;) {
        size_t start = offset;
        if (text_next(text, &offset) != from)
            continue;
        if (!text_append(result, text.data + taken, start - taken) || !text_append_character(result, to))
            return false;
        taken = offset;
    }
    return text_append(result, text.data + taken, text.size - taken);
}

static bool apply_step(text_buffer *result, text_span text, normalizer_step step, bool continues) {
    result->size = 0;
    if (step.kind == RILLE_NORMALIZE_NFC)
        return nfc_normalize(result, text);
    if (step.kind == RILLE_NORMALIZE_REPLACE)
        return normalizer_replace(result, text, step.from, step.to);
    return (continues || text_append_character(result, step.to)) && text_append(result, text.data, text.size);
}

bool normalizer_apply(text_span *text, const normalizer *steps, bool continues, normalizer_scratch *scratch) {
    for (int i = 0; i < steps->count; i++) {
        text_buffer *result = &scratch->buffers[i % 2];
        if (!apply_step(result, *text, steps->steps[i], continues))
            return false;
        *text = text_view(result);
    }
    return true;
}

void normalizer_scratch_free(normalizer_scratch *scratch) {
    free(scratch->buffers[0].data);
    free(scratch->buffers[1].data);
}
