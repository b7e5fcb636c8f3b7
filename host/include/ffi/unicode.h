// Properties of single code points. Any integer may be passed.
#pragma once

#include <stdint.h>

// The general category, such as "Lu". The text is static.
const char *rille_unicode_category(int32_t code);

// The simple case mappings: one code point for one.
int32_t rille_unicode_lower(int32_t code);
int32_t rille_unicode_upper(int32_t code);
int32_t rille_unicode_title(int32_t code);

// The full case folding. Writes one to three code points and returns how many.
int rille_unicode_fold(int32_t folded[3], int32_t code);
