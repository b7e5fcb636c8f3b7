#include "host/text/added_tokens.h"

#include "ffi/tokenizer.h"

enum { END_OF_TOKEN = 256 };

// Unicode's White_Space property.
static bool is_space(int32_t point) {
    utf8proc_category_t category = utf8proc_category(point);
    return (point >= '\t' && point <= '\r') || point == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// Unicode's \w: letters, marks, decimal and letter-like numbers, connectors, joiners and enclosed letters.
static bool is_word_character(int32_t point) {
    utf8proc_category_t category = utf8proc_category(point);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           point == 0x200C || point == 0x200D || (point >= 0x24B6 && point <= 0x24E9) ||
           (point >= 0x1F130 && point <= 0x1F189 && (point - 0x1F130) % 32 < 26);
}

static bool is_single_word(text_span text, size_t start, size_t end) {
    return (start == 0 || !is_word_character(text_previous(text, &start))) &&
           (end == text.size || !is_word_character(text_next(text, &end)));
}

static size_t skip_spaces_back(text_span text, size_t offset, size_t limit) {
    for (size_t previous = offset; offset > limit && is_space(text_previous(text, &previous));)
        offset = previous;
    return offset;
}

size_t added_tokens_skip_spaces(text_span text, size_t offset) {
    for (size_t next = offset; offset < text.size && is_space(text_next(text, &next));)
        offset = next;
    return offset;
}

// The id of the longest token that starts at `start`, or -1. Sets `end` if there is one.
static int32_t longest_at(size_t *end, const added_tokens *trie, text_span text, size_t start) {
    int32_t longest = -1;
    int32_t node = 0;
    for (size_t i = start; i < text.size; i++) {
        node = pair_map_get(&trie->edges, node, (uint8_t)text.data[i]);
        if (node < 0)
            break;
        int32_t id = pair_map_get(&trie->edges, node, END_OF_TOKEN);
        if (id >= 0) {
            longest = id;
            *end = i + 1;
        }
    }
    return longest;
}

bool added_tokens_insert(added_tokens *trie, text_span text, int32_t id) {
    int32_t node = 0;
    for (size_t i = 0; i < text.size; i++) {
        int32_t child = pair_map_get(&trie->edges, node, (uint8_t)text.data[i]);
        if (child < 0) {
            child = ++trie->last_node;
            if (!pair_map_set(&trie->edges, node, (uint8_t)text.data[i], child))
                return false;
        }
        node = child;
    }
    trie->is_first_byte[(uint8_t)text.data[0]] = true;
    return pair_map_set(&trie->edges, node, END_OF_TOKEN, id);
}

int32_t added_tokens_next(text_span *before, added_tokens_walk *walk, const added_tokens *trie,
                          const vocabulary *vocab) {
    text_span text = walk->text;
    while (walk->searched < text.size) {
        size_t start = walk->searched++;
        if (walk->has_escapes && added_tokens_escape_at(text, start)) {
            walk->searched = start + added_tokens_escape_at(text, start);
            text_next(text, &walk->searched);
            continue;
        }
        if (!trie->is_first_byte[(uint8_t)text.data[start]])
            continue;
        int32_t id = longest_at(&walk->searched, trie, text, start);
        if (id < 0)
            continue;
        size_t end = walk->searched;
        int flags = vocabulary_get(vocab, id)->flags;
        if ((flags & RILLE_TOKEN_SINGLE_WORD) && !is_single_word(text, start, end))
            continue;
        if (flags & RILLE_TOKEN_LSTRIP)
            start = skip_spaces_back(text, start, walk->taken);
        // A token can lie in the white space that the one before it took.
        if (flags & RILLE_TOKEN_RSTRIP)
            end = added_tokens_skip_spaces(text, end > walk->taken ? end : walk->taken);
        *before = text_slice(text, walk->taken, start > walk->taken ? start : walk->taken);
        walk->taken = end;
        return id;
    }
    *before = text_slice(text, walk->taken, text.size);
    return -1;
}
