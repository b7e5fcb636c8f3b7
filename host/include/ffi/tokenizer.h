// BPE tokenizers. C reads the vocabulary and the merges; Lua reads the rest of tokenizer.json and adds the stages.
// Text is given with its size and may hold NUL. A character is given as its code point.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ffi/runtime.h"

typedef struct rille_tokenizer rille_tokenizer;

enum {
    RILLE_TOKEN_SPECIAL = 1,
    RILLE_TOKEN_NORMALIZED = 2,
    RILLE_TOKEN_SINGLE_WORD = 4,
    RILLE_TOKEN_LSTRIP = 8,
    RILLE_TOKEN_RSTRIP = 16,
};

// The pieces that a split keeps.
enum {
    RILLE_SPLIT_MATCHES = 1,
    RILLE_SPLIT_GAPS = 2,   // the text between matches
    RILLE_SPLIT_MERGED = 4, // each match is one piece with the gap before it
};

enum {
    RILLE_BPE_BYTE_LEVEL = 1,    // a word starts as its bytes, not its characters
    RILLE_BPE_BYTE_FALLBACK = 2, // a character that the vocabulary lacks becomes tokens such as <0xE2>
    RILLE_BPE_FUSE_UNK = 4,      // a run of unknown characters gives one id
    RILLE_BPE_IGNORE_MERGES = 8, // a word that is a token is taken whole
};

enum { RILLE_NORMALIZE_NFC, RILLE_NORMALIZE_REPLACE, RILLE_NORMALIZE_PREPEND };

// The pieces before which a Metaspace stage puts a space.
enum { RILLE_PREPEND_NEVER, RILLE_PREPEND_FIRST, RILLE_PREPEND_ALWAYS };

int rille_tokenizer_create(rille_host *host, rille_tokenizer **result, const char *json, size_t size);
void rille_tokenizer_destroy(rille_tokenizer *tokenizer);

// The JSON that the tokenizer was made from, less the vocabulary and the merges. Valid as long as the tokenizer.
const char *rille_tokenizer_outline(const rille_tokenizer *tokenizer);

// Sets the model's RILLE_BPE_* options and its unk_token, which may be NULL. Comes before any added token or text.
int rille_tokenizer_set_model(rille_host *host, rille_tokenizer *tokenizer, int options, const char *unknown,
                              size_t size);

// Appends a RILLE_NORMALIZE_* step: NFC, replacing `from` with `to`, or prepending `to`. Comes before any added token,
// because those are normalized too.
int rille_tokenizer_add_normalizer(rille_host *host, rille_tokenizer *tokenizer, int kind, int32_t from, int32_t to);

// Appends a stage that cuts each piece before and after every match of a PCRE2 pattern, and passes on the parts
// that `kept` names. A metered one is slower, but is stopped once its work is out of proportion to the text.
int rille_tokenizer_add_split(rille_host *host, rille_tokenizer *tokenizer, const char *pattern, size_t size, int kept,
                              bool is_metered);

// Appends a stage that puts a space before the pieces that `prepend_scheme` names, unless they start with one, and
// writes each space as `replacement`.
int rille_tokenizer_add_metaspace(rille_host *host, rille_tokenizer *tokenizer, int32_t replacement,
                                  int prepend_scheme);

// Makes `text`, which is not empty, a token that is never split; once per text. Returns its id: the vocabulary's, or
// else the next free one.
int rille_tokenizer_add_token(rille_host *host, rille_tokenizer *tokenizer, const char *text, size_t size, int flags);

// One more than the highest id.
int rille_tokenizer_size(const rille_tokenizer *tokenizer);

// Sets `result` to the id of the token that stands for this text, or to -1.
int rille_tokenizer_find(rille_host *host, int32_t *result, rille_tokenizer *tokenizer, const char *text, size_t size);

// Returns the number of ids, which are left as int32_t in the tokenizer's result. In text that `has_escapes`, U+FDD0
// is dropped, and the character after it is plain text that starts no added token. `previous` is the id that the
// text goes on from, or -1 at the start.
int64_t rille_tokenizer_encode(rille_host *host, rille_tokenizer *tokenizer, const char *text, size_t size,
                               bool has_escapes, int32_t previous);

// Returns the number of bytes left in the result, which need not be valid UTF-8. An id without a token gives none.
// Unless the model is byte-level, these are the tokens' names, which Lua's decoders turn into text.
int64_t rille_tokenizer_decode(rille_host *host, rille_tokenizer *tokenizer, const int32_t *ids, size_t count,
                               bool skip_special);

// What the last encode or decode left. Valid until the next call on the tokenizer.
const void *rille_tokenizer_result(const rille_tokenizer *tokenizer);
