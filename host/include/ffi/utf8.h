// UTF-8 as the Unicode standard defines it: no overlong forms, no surrogates, nothing past U+10FFFF.
#pragma once

// How many leading bytes are whole, valid characters.
size_t rille_utf8_valid_length(const char *bytes, size_t size);

// Writes the bytes with one U+FFFD for each maximal invalid part, and returns the size written: at most 3 * size.
size_t rille_utf8_repair(char *text, const char *bytes, size_t size);
