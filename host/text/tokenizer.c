// Builds a tokenizer, and looks up its tokens.
#include "host/text/tokenizer.h"

#include "ffi/utf8.h"

enum { TEXT_LIMIT = 64 * MEBIBYTE, ADDED_TOKEN_LIMIT = 1024, ALL_ADDED_TOKENS_LIMIT = 4 * MEBIBYTE };

static int read_description(rille_host *host, rille_tokenizer *tokenizer, json_t *root) {
    json_t *model = json_object_get(root, "model");
    if (bpe_read(host, &tokenizer->model, model) < 0)
        return -1;
    json_object_del(model, "vocab");
    json_object_del(model, "merges");
    tokenizer->outline = json_dumps(root, JSON_COMPACT);
    return tokenizer->outline ? 0 : text_no_memory(host);
}

int tokenizer_check_text(rille_host *host, text_span text) {
    if (text.size > TEXT_LIMIT)
        return host_fail(host, "the text has %zu bytes; the limit is %d MiB", text.size, TEXT_LIMIT / MEBIBYTE);
    size_t valid = rille_utf8_valid_length(text.data, text.size);
    if (valid < text.size)
        return host_fail(host, "the text is not valid UTF-8 (byte %zu is 0x%02X); convert it to UTF-8", valid + 1,
                         (uint8_t)text.data[valid]);
    return 0;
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
        split_free(&tokenizer->stages[i].pattern);
    bpe_free(&tokenizer->model);
    free(tokenizer->raw_tokens.edges.slots);
    free(tokenizer->normalized_tokens.edges.slots);
    normalizer_scratch_free(&tokenizer->token_scratch);
    free(tokenizer->result.data);
    free(tokenizer->outline);
    free(tokenizer);
}

const char *rille_tokenizer_outline(const rille_tokenizer *tokenizer) {
    return tokenizer->outline;
}

int rille_tokenizer_set_model(rille_host *host, rille_tokenizer *tokenizer, int options, const char *unknown,
                              size_t size) {
    return bpe_set_options(host, &tokenizer->model, options, (text_span){unknown, size});
}

int rille_tokenizer_add_normalizer(rille_host *host, rille_tokenizer *tokenizer, int kind, int32_t from, int32_t to) {
    normalizer *all = &tokenizer->normalizer;
    if (all->count == NORMALIZER_LIMIT)
        return host_fail(host, "too many stages; the limit is %d", NORMALIZER_LIMIT);
    all->steps[all->count++] = (normalizer_step){kind, from, to};
    return 0;
}

static int add_stage(rille_host *host, rille_tokenizer *tokenizer, tokenizer_stage stage) {
    if (tokenizer->stage_count == STAGE_LIMIT) {
        split_free(&stage.pattern);
        return host_fail(host, "too many stages; the limit is %d", STAGE_LIMIT);
    }
    tokenizer->stages[tokenizer->stage_count++] = stage;
    return 0;
}

int rille_tokenizer_add_split(rille_host *host, rille_tokenizer *tokenizer, const char *pattern, size_t size, int kept,
                              bool is_metered) {
    tokenizer_stage stage = {0};
    if (split_compile(host, &stage.pattern, (text_span){pattern, size}, kept, is_metered) < 0)
        return -1;
    return add_stage(host, tokenizer, stage);
}

int rille_tokenizer_add_metaspace(rille_host *host, rille_tokenizer *tokenizer, int32_t replacement,
                                  int prepend_scheme) {
    return add_stage(host, tokenizer, (tokenizer_stage){.replacement = replacement, .prepend_scheme = prepend_scheme});
}

// The text that a token is looked for as, and that it is decoded from. False if memory has run out.
static bool text_of(text_span *text, rille_tokenizer *tokenizer, const vocabulary_token *token) {
    *text = vocabulary_name(&tokenizer->model.vocab, token);
    return !(token->flags & RILLE_TOKEN_NORMALIZED) ||
           normalizer_apply(text, &tokenizer->normalizer, false, &tokenizer->token_scratch);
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
    if (tokenizer_check_text(host, name) < 0)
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

    added_tokens *trie = flags & RILLE_TOKEN_NORMALIZED ? &tokenizer->normalized_tokens : &tokenizer->raw_tokens;
    return text_of(&name, tokenizer, token) && added_tokens_insert(trie, name, id) ? id : text_no_memory(host);
}

int rille_tokenizer_size(const rille_tokenizer *tokenizer) {
    return vocabulary_size(&tokenizer->model.vocab);
}

int rille_tokenizer_find(rille_host *host, int32_t *result, rille_tokenizer *tokenizer, const char *text, size_t size) {
    const vocabulary *vocab = &tokenizer->model.vocab;
    *result = vocabulary_find(vocab, (text_span){text, size});
    if (*result >= 0 && vocabulary_get(vocab, *result)->is_added)
        return 0;
    if (!(tokenizer->model.options & RILLE_BPE_BYTE_LEVEL)) {
        if (*result < 0 && size == 1)
            *result = tokenizer->model.byte_ids[(uint8_t)text[0]];
        return 0;
    }
    if (!vocabulary_spell(&tokenizer->result, (text_span){text, size}))
        return text_no_memory(host);
    *result = vocabulary_find(vocab, text_view(&tokenizer->result));
    return 0;
}

int64_t rille_tokenizer_decode(rille_host *host, rille_tokenizer *tokenizer, const int32_t *ids, size_t count,
                               bool skip_special) {
    const vocabulary *vocab = &tokenizer->model.vocab;
    tokenizer->result.size = 0;
    for (size_t i = 0; i < count; i++) {
        const vocabulary_token *token = vocabulary_get(vocab, ids[i]);
        if (!token || (skip_special && (token->flags & RILLE_TOKEN_SPECIAL)))
            continue;
        text_span name;
        if (!text_of(&name, tokenizer, token))
            return text_no_memory(host);
        bool ok = tokenizer->model.options & RILLE_BPE_BYTE_LEVEL
                      ? vocabulary_append_bytes(&tokenizer->result, name)
                      : text_append(&tokenizer->result, name.data, name.size);
        if (!ok)
            return text_no_memory(host);
    }
    return (int64_t)tokenizer->result.size;
}

const void *rille_tokenizer_result(const rille_tokenizer *tokenizer) {
    return tokenizer->result.data ? tokenizer->result.data : "";
}
