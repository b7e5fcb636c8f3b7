// The pipeline: added tokens, normalization, added tokens of the normalized text, the stages, then BPE on each word.
#include "ffi/tokenizer.h"

#include "ffi/utf8.h"
#include "host/text/added_tokens.h"
#include "host/text/bpe.h"
#include "host/text/nfc.h"
#include "host/text/split.h"

enum {
    MEBIBYTE = 1 << 20,
    TEXT_LIMIT = 64 * MEBIBYTE,
    ADDED_TOKEN_LIMIT = 1024,
    ALL_ADDED_TOKENS_LIMIT = 4 * MEBIBYTE,
    STAGE_LIMIT = 32,
    // What the metered patterns may take in one call. The base is for real ones that are quadratic, such as \s+$.
    BASE_STEPS = 20000000,
    STEPS_PER_BYTE = 500,
};

struct rille_tokenizer {
    char *outline;
    bpe_model model;
    added_tokens raw_tokens, normalized_tokens;
    size_t added_bytes;
    bool uses_nfc;
    split_pattern stages[STAGE_LIMIT]; // one without code adds the prefix space
    int stage_count;
    text_buffer result;
};

// One call of rille_tokenizer_encode.
typedef struct {
    rille_host *host;
    rille_tokenizer *tokenizer;
    bool has_escapes;
    text_buffer normalized, unescaped, scratch;
    int64_t steps_left;
} encoding;

static int check_text(rille_host *host, text_span text) {
    if (text.size > TEXT_LIMIT)
        return host_fail(host, "the text has %zu bytes; the limit is %d MiB", text.size, TEXT_LIMIT / MEBIBYTE);
    size_t valid = rille_utf8_valid_length(text.data, text.size);
    if (valid < text.size)
        return host_fail(host, "the text is not valid UTF-8 (byte %zu is 0x%02X); convert it to UTF-8", valid + 1,
                         (uint8_t)text.data[valid]);
    return 0;
}

static int read_description(rille_host *host, rille_tokenizer *tokenizer, json_t *root) {
    json_t *model = json_object_get(root, "model");
    if (bpe_read(host, &tokenizer->model, model) < 0)
        return -1;
    json_object_del(model, "vocab");
    json_object_del(model, "merges");
    tokenizer->outline = json_dumps(root, JSON_COMPACT);
    return tokenizer->outline ? 0 : text_no_memory(host);
}

int rille_tokenizer_create(rille_host *host, rille_tokenizer **result, const char *json, size_t size) {
    json_error_t error;
    json_t *root = json_loadb(json, size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error);
    if (!root)
        return host_fail(host, "invalid JSON at line %d, column %d: %s", error.line, error.column, error.text);
    rille_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    int status = tokenizer ? read_description(host, tokenizer, root) : text_no_memory(host);
    json_decref(root);
    if (status < 0)
        rille_tokenizer_destroy(tokenizer);
    else
        *result = tokenizer;
    return status;
}

void rille_tokenizer_destroy(rille_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    for (int i = 0; i < tokenizer->stage_count; i++)
        split_free(&tokenizer->stages[i]);
    bpe_free(&tokenizer->model);
    free(tokenizer->raw_tokens.edges.slots);
    free(tokenizer->normalized_tokens.edges.slots);
    free(tokenizer->result.data);
    free(tokenizer->outline);
    free(tokenizer);
}

const char *rille_tokenizer_outline(const rille_tokenizer *tokenizer) {
    return tokenizer->outline;
}

void rille_tokenizer_use_nfc(rille_tokenizer *tokenizer) {
    tokenizer->uses_nfc = true;
}

static int add_stage(rille_host *host, rille_tokenizer *tokenizer, split_pattern stage) {
    if (tokenizer->stage_count == STAGE_LIMIT) {
        split_free(&stage);
        return host_fail(host, "too many stages; the limit is %d", STAGE_LIMIT);
    }
    tokenizer->stages[tokenizer->stage_count++] = stage;
    return 0;
}

int rille_tokenizer_add_split(rille_host *host, rille_tokenizer *tokenizer, const char *pattern, size_t size, int kept,
                              bool is_metered) {
    split_pattern stage;
    if (split_compile(host, &stage, (text_span){pattern, size}, kept, is_metered) < 0)
        return -1;
    return add_stage(host, tokenizer, stage);
}

int rille_tokenizer_add_prefix_space(rille_host *host, rille_tokenizer *tokenizer) {
    return add_stage(host, tokenizer, (split_pattern){0});
}

int rille_tokenizer_add_token(rille_host *host, rille_tokenizer *tokenizer, const char *text, size_t size, int flags) {
    text_span name = {text, size};
    if (size == 0)
        return host_fail(host, "an added token is empty");
    if (size > ADDED_TOKEN_LIMIT)
        return host_fail(host, "an added token has %zu bytes; the limit is %d", size, ADDED_TOKEN_LIMIT);
    tokenizer->added_bytes += size;
    if (tokenizer->added_bytes > ALL_ADDED_TOKENS_LIMIT)
        return host_fail(host, "the added tokens exceed the limit of %d MiB in all", ALL_ADDED_TOKENS_LIMIT / MEBIBYTE);
    if (check_text(host, name) < 0)
        return -1;
    vocabulary *vocab = &tokenizer->model.vocab;
    int32_t id = vocabulary_find(vocab, name);
    if (id < 0) {
        id = vocabulary_size(vocab);
        if (vocabulary_add(host, vocab, name, id) < 0)
            return -1;
    }
    vocabulary_token *token = vocabulary_get(vocab, id);
    token->is_added = true;
    token->flags = (uint8_t)flags;

    bool is_normalized = flags & RILLE_TOKEN_NORMALIZED;
    if (is_normalized && tokenizer->uses_nfc) {
        if (!nfc_normalize(&tokenizer->result, name))
            return text_no_memory(host);
        name = text_view(&tokenizer->result);
    }
    added_tokens *trie = is_normalized ? &tokenizer->normalized_tokens : &tokenizer->raw_tokens;
    return added_tokens_insert(trie, name, id) ? id : text_no_memory(host);
}

int rille_tokenizer_size(const rille_tokenizer *tokenizer) {
    return vocabulary_size(&tokenizer->model.vocab);
}

int rille_tokenizer_find(rille_host *host, int32_t *result, rille_tokenizer *tokenizer, const char *text, size_t size) {
    const vocabulary *vocab = &tokenizer->model.vocab;
    *result = vocabulary_find(vocab, (text_span){text, size});
    if (*result >= 0 && vocabulary_get(vocab, *result)->is_added)
        return 0;
    if (!vocabulary_spell(&tokenizer->result, (text_span){text, size}))
        return text_no_memory(host);
    *result = vocabulary_find(vocab, text_view(&tokenizer->result));
    return 0;
}

// Runs a piece of text through the stages from `stage` on.
static int encode_piece(encoding *call, text_span text, int stage) {
    rille_tokenizer *tokenizer = call->tokenizer;
    if (stage == tokenizer->stage_count)
        return bpe_encode(&tokenizer->result, &tokenizer->model, text, &call->scratch) ? 0 : text_no_memory(call->host);

    if (!tokenizer->stages[stage].code) {
        text_buffer spaced = {0};
        bool ok = (text.data[0] == ' ' || text_append(&spaced, " ", 1)) && text_append(&spaced, text.data, text.size);
        int status = ok ? encode_piece(call, text_view(&spaced), stage + 1) : text_no_memory(call->host);
        free(spaced.data);
        return status;
    }

    split_walk walk = {.text = text, .steps_left = &call->steps_left};
    for (;;) {
        text_span piece;
        int status = split_next(call->host, &piece, &walk, &tokenizer->stages[stage]);
        if (status <= 0)
            return status;
        if (encode_piece(call, piece, stage + 1) < 0)
            return -1;
    }
}

// Gives the trie's tokens their ids, and passes each stretch of text between them to `encode_plain`.
static int encode_around(encoding *call, text_span text, const added_tokens *trie,
                         int (*encode_plain)(encoding *, text_span)) {
    added_tokens_walk walk = {.text = text, .has_escapes = call->has_escapes};
    for (;;) {
        text_span before;
        int32_t id = added_tokens_next(&before, &walk, trie, &call->tokenizer->model.vocab);
        if (before.size > 0 && encode_plain(call, before) < 0)
            return -1;
        if (id < 0)
            return 0;
        if (!text_append(&call->tokenizer->result, &id, sizeof id))
            return text_no_memory(call->host);
    }
}

static int encode_normalized(encoding *call, text_span text) {
    if (!call->has_escapes)
        return encode_piece(call, text, 0);
    char *plain = text_reserve(&call->unescaped, text.size);
    if (!plain)
        return text_no_memory(call->host);
    size_t size = 0;
    for (size_t i = 0; i < text.size; i++) {
        i += added_tokens_escape_at(text, i);
        plain[size++] = text.data[i];
    }
    return encode_piece(call, (text_span){plain, size}, 0);
}

static int encode_raw(encoding *call, text_span text) {
    if (call->tokenizer->uses_nfc) {
        if (!nfc_normalize(&call->normalized, text))
            return text_no_memory(call->host);
        text = text_view(&call->normalized);
    }
    return encode_around(call, text, &call->tokenizer->normalized_tokens, encode_normalized);
}

int64_t rille_tokenizer_encode(rille_host *host, rille_tokenizer *tokenizer, const char *text, size_t size,
                               bool has_escapes) {
    if (check_text(host, (text_span){text, size}) < 0)
        return -1;
    encoding call = {.host = host, .tokenizer = tokenizer, .steps_left = BASE_STEPS + STEPS_PER_BYTE * (int64_t)size};
    call.has_escapes = has_escapes;
    tokenizer->result.size = 0;
    int status = encode_around(&call, (text_span){text, size}, &tokenizer->raw_tokens, encode_raw);
    free(call.normalized.data);
    free(call.unescaped.data);
    free(call.scratch.data);
    return status < 0 ? -1 : (int64_t)(tokenizer->result.size / sizeof(int32_t));
}

int64_t rille_tokenizer_decode(rille_host *host, rille_tokenizer *tokenizer, const int32_t *ids, size_t count,
                               bool skip_special) {
    const vocabulary *vocab = &tokenizer->model.vocab;
    tokenizer->result.size = 0;
    for (size_t i = 0; i < count; i++) {
        const vocabulary_token *token = vocabulary_get(vocab, ids[i]);
        if (!token || (skip_special && (token->flags & RILLE_TOKEN_SPECIAL)))
            continue;
        if (!vocabulary_append_bytes(&tokenizer->result, vocab, token))
            return text_no_memory(host);
    }
    return (int64_t)tokenizer->result.size;
}

const void *rille_tokenizer_result(const rille_tokenizer *tokenizer) {
    return tokenizer->result.data ? tokenizer->result.data : "";
}
