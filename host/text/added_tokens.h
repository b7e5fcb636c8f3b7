// Finds added tokens, such as <|im_end|>, in text: the leftmost first, and of those the longest.
#pragma once

#include "host/text/pair_map.h"
#include "host/text/vocabulary.h"

// A trie. Zeroed, it is empty. The owner frees `edges.slots`.
typedef struct {
    pair_map edges; // (node, byte) -> node, and (node, 256) -> the id of the token that ends there
    int32_t last_node;
    bool is_first_byte[256];
} added_tokens;

// A walk through one text, which starts with the other fields zeroed.
typedef struct {
    text_span text;
    bool has_escapes;
    size_t searched; // where the search goes on
    size_t taken;    // the end of the last token, with any white space that it took
} added_tokens_walk;

// The size of the escape character at `offset`; 0 if there is none, or if it has nothing to escape.
static inline size_t added_tokens_escape_at(text_span text, size_t offset) {
    static const char escape[] = "\xEF\xB7\x90";
    size_t size = sizeof escape - 1;
    return text.size - offset > size && memcmp(text.data + offset, escape, size) == 0 ? size : 0;
}

// The end of the white space at `offset`, which an rstrip token takes.
size_t added_tokens_skip_spaces(text_span text, size_t offset);

// False if memory has run out.
bool added_tokens_insert(added_tokens *trie, text_span text, int32_t id);

// Returns the next token's id, or -1 at the end, and sets `before` to the plain text that comes first.
int32_t added_tokens_next(text_span *before, added_tokens_walk *walk, const added_tokens *trie,
                          const vocabulary *vocab);
