#include "host/text/bpe.h"

#include <stdio.h>

static text_span span_of(const json_t *string) {
    return (text_span){json_string_value(string), json_string_length(string)};
}

static bool is_unset(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_string(value) && json_string_length(value) == 0) ||
           (json_is_number(value) && json_number_value(value) == 0);
}

static int check_kind(rille_host *host, const json_t *description) {
    if (!json_is_object(description))
        return host_fail(host, "no \"model\" object; this is not a tokenizer file");
    // Early files name no type; of those, only BPE has merges.
    const char *type = json_string_value(json_object_get(description, "type"));
    if (type && strcmp(type, "BPE") != 0)
        return host_fail(host, "unsupported model \"%s\"; Rille reads BPE", type);
    if (!json_is_object(json_object_get(description, "vocab")) ||
        !json_is_array(json_object_get(description, "merges")))
        return host_fail(host, "the model needs a \"vocab\" object and a \"merges\" list; Rille reads BPE");

    const char *unsupported[] = {"dropout", "continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < sizeof unsupported / sizeof *unsupported; i++) {
        if (!is_unset(json_object_get(description, unsupported[i])))
            return host_fail(host, "unsupported model option \"%s\"", unsupported[i]);
    }
    return 0;
}

static int read_vocabulary(rille_host *host, vocabulary *vocab, json_t *entries) {
    const char *key;
    const json_t *value;
    json_object_foreach(entries, key, value) {
        text_span name = {key, strlen(key)};
        double id = json_number_value(value);
        if (!json_is_number(value) || id < 0 || id >= VOCABULARY_LIMIT || id != (int32_t)id)
            return host_fail(host, "the id of token \"%.*s\" must be an integer from 0 to %d", text_shown(name), key,
                             VOCABULARY_LIMIT - 1);
        if (vocabulary_add(host, vocab, name, (int32_t)id) < 0)
            return -1;
    }
    return 0;
}

// A merge is written "a b" or ["a", "b"].
static bool split_merge(text_span *left, text_span *right, const json_t *merge) {
    if (json_is_array(merge)) {
        *left = span_of(json_array_get(merge, 0));
        *right = span_of(json_array_get(merge, 1));
        return json_array_size(merge) == 2 && left->data && right->data;
    }
    text_span both = span_of(merge);
    const char *space = both.data ? memchr(both.data, ' ', both.size) : NULL;
    if (!space)
        return false;
    *left = text_slice(both, 0, space - both.data);
    *right = text_slice(both, left->size + 1, both.size);
    return !memchr(right->data, ' ', right->size);
}

static int read_merge(rille_host *host, bpe_model *model, int32_t rank, const json_t *merge, text_buffer *scratch) {
    text_span names[3];
    if (!split_merge(&names[0], &names[1], merge))
        return host_fail(host, "merge %d must be two tokens, as \"a b\" or [\"a\", \"b\"]", rank + 1);
    scratch->size = 0;
    if (!text_append(scratch, names[0].data, names[0].size) || !text_append(scratch, names[1].data, names[1].size))
        return text_no_memory(host);
    names[2] = text_view(scratch);

    int32_t ids[3];
    for (int i = 0; i < 3; i++) {
        ids[i] = vocabulary_find(&model->vocab, names[i]);
        if (ids[i] < 0)
            return host_fail(host, "merge %d needs the token \"%.*s\", which is not in the vocabulary", rank + 1,
                             text_shown(names[i]), names[i].data);
    }
    model->merged_ids[rank] = ids[2];
    return pair_map_set(&model->ranks, ids[0], ids[1], rank) ? 0 : text_no_memory(host);
}

static int read_merges(rille_host *host, bpe_model *model, const json_t *merges, text_buffer *scratch) {
    size_t count = json_array_size(merges);
    model->merged_ids = calloc(count + 1, sizeof *model->merged_ids);
    if (!model->merged_ids)
        return text_no_memory(host);
    for (size_t rank = 0; rank < count; rank++) {
        if (read_merge(host, model, (int32_t)rank, json_array_get(merges, rank), scratch) < 0)
            return -1;
    }
    return 0;
}

int bpe_read(rille_host *host, bpe_model *model, const json_t *description) {
    if (check_kind(host, description) < 0 ||
        read_vocabulary(host, &model->vocab, json_object_get(description, "vocab")) < 0)
        return -1;
    model->size = vocabulary_size(&model->vocab);

    text_buffer scratch = {0};
    int status = read_merges(host, model, json_object_get(description, "merges"), &scratch);
    free(scratch.data);
    return status;
}

// False if memory has run out.
static bool find_bytes(bpe_model *model, text_buffer *scratch) {
    for (int i = 0; i < 256; i++) {
        char byte = (char)i;
        char name[sizeof "<0x00>"];
        model->byte_ids[i] = -1;
        if (model->options & RILLE_BPE_BYTE_LEVEL) {
            if (!vocabulary_spell(scratch, (text_span){&byte, 1}))
                return false;
            model->byte_ids[i] = vocabulary_find(&model->vocab, text_view(scratch));
        } else if (model->options & RILLE_BPE_BYTE_FALLBACK) {
            (void)snprintf(name, sizeof name, "<0x%02X>", (uint8_t)byte);
            model->byte_ids[i] = vocabulary_find(&model->vocab, (text_span){name, sizeof name - 1});
        }
    }
    return true;
}

int bpe_set_options(rille_host *host, bpe_model *model, int options, text_span unknown) {
    model->options = options;
    model->unknown_id = unknown.data ? vocabulary_find(&model->vocab, unknown) : -1;
    text_buffer scratch = {0};
    bool ok = find_bytes(model, &scratch);
    free(scratch.data);
    if (!ok)
        return text_no_memory(host);
    for (int i = 0; i < 256; i++) {
        if (model->byte_ids[i] < 0 && unknown.data && model->unknown_id < 0)
            return host_fail(host, "the unk_token \"%.*s\" is not in the vocabulary", text_shown(unknown),
                             unknown.data);
    }
    return 0;
}

void bpe_free(bpe_model *model) {
    vocabulary_free(&model->vocab);
    free(model->ranks.slots);
    free(model->merged_ids);
}
