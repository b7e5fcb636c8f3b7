#include "host/text/vocabulary.h"

// Printable bytes of Latin-1 spell themselves. The other 68 take the characters from U+0100 on, in order.
static int32_t letter_of_byte(uint8_t byte) {
    if (byte <= 0x20)
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

// -1 if the character spells no byte.
static int byte_of_letter(int32_t letter) {
    if (letter < 0x100)
        return letter_of_byte((uint8_t)letter) == letter ? letter : -1;
    if (letter < 0x121)
        return letter - 0x100;
    if (letter < 0x143)
        return 0x7F + (letter - 0x121);
    return letter == 0x143 ? 0xAD : -1;
}

text_span vocabulary_name(const vocabulary *vocab, const vocabulary_token *token) {
    return (text_span){vocab->names.data + token->offset, token->size};
}

// The slot that holds the name's id, or the free one where it belongs.
static int32_t *probe(const vocabulary *vocab, text_span name) {
    uint64_t hash = 0;
    for (size_t i = 0; i < name.size; i++)
        hash = (hash + (uint8_t)name.data[i]) * 0x9E3779B97F4A7C15U;
    const vocabulary_token *tokens = (const vocabulary_token *)vocab->tokens.data;
    for (size_t i = hash >> 40;; i++) {
        int32_t *slot = &vocab->slots[i & (vocab->capacity - 1)];
        if (*slot < 0)
            return slot;
        text_span other = vocabulary_name(vocab, &tokens[*slot]);
        if (other.size == name.size && memcmp(other.data, name.data, name.size) == 0)
            return slot;
    }
}

static bool grow_slots(vocabulary *vocab) {
    size_t capacity = vocab->capacity ? 2 * vocab->capacity : 1024;
    int32_t *slots = malloc(capacity * sizeof *slots);
    if (!slots)
        return false;
    memset(slots, 0xFF, capacity * sizeof *slots);
    free(vocab->slots);
    vocab->slots = slots;
    vocab->capacity = capacity;
    for (int32_t id = 0; id < vocabulary_size(vocab); id++) {
        const vocabulary_token *token = vocabulary_get(vocab, id);
        if (token)
            *probe(vocab, vocabulary_name(vocab, token)) = id;
    }
    return true;
}

void vocabulary_free(vocabulary *vocab) {
    free(vocab->names.data);
    free(vocab->tokens.data);
    free(vocab->slots);
}

int32_t vocabulary_size(const vocabulary *vocab) {
    return (int32_t)(vocab->tokens.size / sizeof(vocabulary_token));
}

vocabulary_token *vocabulary_get(const vocabulary *vocab, int32_t id) {
    if (id < 0 || id >= vocabulary_size(vocab))
        return NULL;
    vocabulary_token *token = (vocabulary_token *)vocab->tokens.data + id;
    return token->exists ? token : NULL;
}

int32_t vocabulary_find(const vocabulary *vocab, text_span name) {
    return vocab->count ? *probe(vocab, name) : -1;
}

int vocabulary_add(rille_host *host, vocabulary *vocab, text_span name, int32_t id) {
    if (name.size > TOKEN_NAME_LIMIT)
        return host_fail(host, "token %d has %zu bytes; the limit is %d", id, name.size, TOKEN_NAME_LIMIT);
    if (id >= VOCABULARY_LIMIT || vocab->names.size + name.size > UINT32_MAX)
        return host_fail(host, "the vocabulary is too large; the limit is %d tokens", VOCABULARY_LIMIT);
    const vocabulary_token *owner = vocabulary_get(vocab, id);
    if (owner) {
        text_span other = vocabulary_name(vocab, owner);
        return host_fail(host, "the tokens \"%.*s\" and \"%.*s\" both have id %d", text_shown(other), other.data,
                         text_shown(name), name.data, id);
    }
    if (2 * vocab->count >= vocab->capacity && !grow_slots(vocab))
        return text_no_memory(host);
    while (vocabulary_size(vocab) <= id) {
        if (!text_append(&vocab->tokens, &(vocabulary_token){0}, sizeof(vocabulary_token)))
            return text_no_memory(host);
    }
    vocabulary_token token = {.offset = (uint32_t)vocab->names.size, .size = (uint32_t)name.size, .exists = true};
    if (!text_append(&vocab->names, name.data, name.size))
        return text_no_memory(host);
    ((vocabulary_token *)vocab->tokens.data)[id] = token;
    *probe(vocab, name) = id;
    vocab->count++;
    return 0;
}

bool vocabulary_spell(text_buffer *name, text_span bytes) {
    name->size = 0;
    uint8_t *room = text_reserve(name, 2 * bytes.size);
    if (!room)
        return false;
    for (size_t i = 0; i < bytes.size; i++)
        name->size += utf8proc_encode_char(letter_of_byte(bytes.data[i]), room + name->size);
    return true;
}

bool vocabulary_append_bytes(text_buffer *bytes, text_span name) {
    uint8_t *room = text_reserve(bytes, name.size);
    if (!room)
        return false;
    size_t count = 0;
    for (size_t offset = 0; offset < name.size;) {
        int byte = byte_of_letter(text_next(name, &offset));
        // A name that is no spelling of bytes stands for itself.
        if (byte < 0)
            return text_append(bytes, name.data, name.size);
        room[count++] = (uint8_t)byte;
    }
    bytes->size += count;
    return true;
}
