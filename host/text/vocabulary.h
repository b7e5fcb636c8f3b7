// Token names and their ids. A name is what tokenizer.json holds. A byte-level one spells each byte as one printable
// character, so " the" is named "Ġthe". An added token is named by its own text.
#pragma once

#include "host/text/span.h"

enum { VOCABULARY_LIMIT = 1 << 22, TOKEN_NAME_LIMIT = 4096 };

typedef struct {
    uint32_t offset, size; // of the name, which may be empty
    bool exists;           // false for an id without a token
    bool is_added;
    uint8_t flags; // RILLE_TOKEN_*, of an added token
} vocabulary_token;

// Zeroed, it is empty.
typedef struct {
    text_buffer names;
    text_buffer tokens; // vocabulary_token by id
    int32_t *slots;     // a hash table of ids by name
    size_t count, capacity;
} vocabulary;

void vocabulary_free(vocabulary *vocab);

// One more than the highest id.
int32_t vocabulary_size(const vocabulary *vocab);

// NULL if the id has no token.
vocabulary_token *vocabulary_get(const vocabulary *vocab, int32_t id);

text_span vocabulary_name(const vocabulary *vocab, const vocabulary_token *token);

// -1 if no token has this name.
int32_t vocabulary_find(const vocabulary *vocab, text_span name);

// Gives a new name to an id that has none.
int vocabulary_add(rille_host *host, vocabulary *vocab, text_span name, int32_t id);

// Sets `name` to the spelling of these bytes. False if memory has run out.
bool vocabulary_spell(text_buffer *name, text_span bytes);

// Appends the bytes that a byte-level name spells. False if memory has run out.
bool vocabulary_append_bytes(text_buffer *bytes, text_span name);
