// JSON text to a jansson tree, including two things that jansson refuses: U+0000 in keys and integers past 64 bits.
#pragma once

#include <jansson.h>

enum { JSON_DEPTH_LIMIT = 1000, JSON_SIZE_LIMIT = 1 << 30 };

// In the tree's strings and keys, JSON_MARK followed by '0' or '1' stands for that byte, 0 or 1. A string that starts
// with JSON_MARK and JSON_MARK_DIGITS is an integer too long for a double, and the rest of it is its digits.
enum { JSON_MARK = 1, JSON_MARK_DIGITS = '#' };

typedef struct {
    size_t line, column; // from 1; columns count characters
    char cause[JSON_ERROR_TEXT_LENGTH];
} json_fault;

// Returns NULL after filling `fault`. `flags` adds to jansson's decoding flags.
json_t *json_parse(json_fault *fault, const char *text, size_t size, size_t flags);
