// The pipeline: added tokens, normalization, added tokens of the normalized text, the stages, then BPE on each word.
#include "host/text/tokenizer.h"

enum {
    // What the metered patterns may take in one call. The base is for real ones that are quadratic, such as \s+$.
    BASE_STEPS = 20000000,
    STEPS_PER_BYTE = 500,
};

// What a piece of text follows, which decides whether a space is put before it.
typedef enum {
    AFTER_NOTHING,
    AFTER_RAW_TOKEN, // an added token that is found before normalization
    AFTER_CUT,       // any other added token, or another piece of a split
    AFTER_TEXT,      // text that was encoded earlier, and that this goes on from
} text_place;

// One call of rille_tokenizer_encode.
typedef struct {
    rille_host *host;
    rille_tokenizer *tokenizer;
    bool has_escapes;
    normalizer_scratch normalized;
    text_buffer unescaped, scratch;
    int64_t steps_left;
} encoding;

static text_place place_after(const vocabulary_token *token) {
    if (!token || !token->is_added)
        return AFTER_TEXT;
    return token->flags & RILLE_TOKEN_NORMALIZED ? AFTER_CUT : AFTER_RAW_TOKEN;
}

static bool apply_metaspace(text_buffer *result, text_span text, text_place place, const tokenizer_stage *stage) {
    size_t offset = 0;
    int32_t first = text_next(text, &offset);
    bool prepends = (stage->prepend_scheme == RILLE_PREPEND_ALWAYS && place != AFTER_TEXT) ||
                    (stage->prepend_scheme == RILLE_PREPEND_FIRST && place == AFTER_NOTHING);
    if (prepends && first != ' ' && first != stage->replacement && !text_append_character(result, stage->replacement))
        return false;
    return normalizer_replace(result, text, ' ', stage->replacement);
}

// Runs a piece of text through the stages from number `index` on.
static int encode_piece(encoding *call, text_span text, text_place place, int index) {
    rille_tokenizer *tokenizer = call->tokenizer;
    if (index == tokenizer->stage_count)
        return bpe_encode(&tokenizer->result, &tokenizer->model, text, &call->scratch) ? 0 : text_no_memory(call->host);

    tokenizer_stage *stage = &tokenizer->stages[index];
    if (!stage->pattern.code) {
        text_buffer spaced = {0};
        bool ok = apply_metaspace(&spaced, text, place, stage);
        int status = ok ? encode_piece(call, text_view(&spaced), place, index + 1) : text_no_memory(call->host);
        free(spaced.data);
        return status;
    }

    split_walk walk = {.text = text, .steps_left = &call->steps_left};
    for (;;) {
        text_span piece;
        int status = split_next(call->host, &piece, &walk, &stage->pattern);
        if (status <= 0)
            return status;
        if (encode_piece(call, piece, piece.data == text.data ? place : AFTER_CUT, index + 1) < 0)
            return -1;
    }
}

// Gives the trie's tokens their ids, and passes each stretch of text between them to `encode_plain`.
static int encode_around(encoding *call, text_span text, text_place place, const added_tokens *trie,
                         int (*encode_plain)(encoding *, text_span, text_place)) {
    const vocabulary *vocab = &call->tokenizer->model.vocab;
    added_tokens_walk walk = {.text = text, .has_escapes = call->has_escapes};
    for (;;) {
        text_span before;
        int32_t id = added_tokens_next(&before, &walk, trie, vocab);
        if (before.size > 0 && encode_plain(call, before, place) < 0)
            return -1;
        if (id < 0)
            return 0;
        if (!text_append(&call->tokenizer->result, &id, sizeof id))
            return text_no_memory(call->host);
        place = place_after(vocabulary_get(vocab, id));
    }
}

static int encode_normalized(encoding *call, text_span text, text_place place) {
    if (!call->has_escapes)
        return encode_piece(call, text, place, 0);
    char *plain = text_reserve(&call->unescaped, text.size);
    if (!plain)
        return text_no_memory(call->host);
    size_t size = 0;
    for (size_t i = 0; i < text.size; i++) {
        i += added_tokens_escape_at(text, i);
        plain[size++] = text.data[i];
    }
    return encode_piece(call, (text_span){plain, size}, place, 0);
}

static int encode_raw(encoding *call, text_span text, text_place place) {
    bool continues = place == AFTER_CUT || place == AFTER_TEXT;
    if (!normalizer_apply(&text, &call->tokenizer->normalizer, continues, &call->normalized))
        return text_no_memory(call->host);
    return encode_around(call, text, place, &call->tokenizer->normalized_tokens, encode_normalized);
}

int64_t rille_tokenizer_encode(rille_host *host, rille_tokenizer *tokenizer, const char *text, size_t size,
                               bool has_escapes, int32_t previous) {
    text_span rest = {text, size};
    if (tokenizer_check_text(host, rest) < 0)
        return -1;
    const vocabulary_token *token = vocabulary_get(&tokenizer->model.vocab, previous);
    if (token && (token->flags & RILLE_TOKEN_RSTRIP))
        rest = text_slice(rest, added_tokens_skip_spaces(rest, 0), size);
    text_place place = previous < 0 ? AFTER_NOTHING : place_after(token);

    encoding call = {.host = host, .tokenizer = tokenizer, .steps_left = BASE_STEPS + STEPS_PER_BYTE * (int64_t)size};
    call.has_escapes = has_escapes;
    tokenizer->result.size = 0;
    int status = encode_around(&call, rest, place, &tokenizer->raw_tokens, encode_raw);
    normalizer_scratch_free(&call.normalized);
    free(call.unescaped.data);
    free(call.scratch.data);
    return status < 0 ? -1 : (int64_t)(tokenizer->result.size / sizeof(int32_t));
}
