#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "ffi/utf8.h"

// The size of the character at `bytes` or, where none is valid, of the longest start of one (at least 1).
static size_t scan_character(bool *valid, const unsigned char *bytes, size_t size) {
    unsigned char lead = bytes[0];
    *valid = lead < 0x80;
    if (lead < 0xC2 || lead > 0xF4)
        return 1;
    size_t wanted = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    // The second byte's range is what rules out overlong forms, surrogates and values past U+10FFFF.
    unsigned char low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    size_t found = 1;
    while (found < wanted && found < size && bytes[found] >= low && bytes[found] <= high) {
        found++;
        low = 0x80;
        high = 0xBF;
    }
    *valid = found == wanted;
    return found;
}

size_t rille_utf8_valid_length(const char *bytes, size_t size) {
    size_t at = 0;
    while (at < size) {
        bool valid;
        size_t step = scan_character(&valid, (const unsigned char *)bytes + at, size - at);
        if (!valid)
            break;
        at += step;
    }
    return at;
}

size_t rille_utf8_repair(char *text, const char *bytes, size_t size) {
    static const unsigned char replacement[] = {0xEF, 0xBF, 0xBD};
    size_t written = 0;
    for (size_t at = 0; at < size;) {
        bool valid;
        size_t step = scan_character(&valid, (const unsigned char *)bytes + at, size - at);
        size_t count = valid ? step : sizeof replacement;
        memcpy(text + written, valid ? (const void *)(bytes + at) : replacement, count);
        written += count;
        at += step;
    }
    return written;
}
