// UTF-8 by utf8proc: no overlong forms, no surrogates, nothing past U+10FFFF.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Reads the first character, and returns its size; negative if it is not valid.
int rille_utf8_decode(int32_t *code, const char *bytes, size_t size);

// Writes a character, and returns its size: at most 4.
int rille_utf8_encode(char *bytes, int32_t code);

// How many leading bytes are whole, valid characters.
size_t rille_utf8_valid_length(const char *bytes, size_t size);

// Writes the bytes with one U+FFFD for each maximal invalid part, and returns the size written: at most 3 * size.
size_t rille_utf8_repair(char *text, const char *bytes, size_t size);
