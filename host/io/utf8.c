#include <string.h>
#include <utf8proc.h>

#include "ffi/utf8.h"

int rille_utf8_decode(int32_t *code, const char *bytes, size_t size) {
    return (int)utf8proc_iterate((const uint8_t *)bytes, (utf8proc_ssize_t)size, code);
}

int rille_utf8_encode(char *bytes, int32_t code) {
    return (int)utf8proc_encode_char(code, (uint8_t *)bytes);
}

size_t rille_utf8_valid_length(const char *bytes, size_t size) {
    size_t at = 0;
    while (at < size) {
        int32_t code;
        int step = (uint8_t)bytes[at] < 0x80 ? 1 : rille_utf8_decode(&code, bytes + at, size - at);
        if (step < 0)
            break;
        at += step;
    }
    return at;
}

// The size of the invalid part at `bytes`: the longest start that more bytes could make a character of, or else 1.
static size_t invalid_length(const char *bytes, size_t size) {
    size_t length = size < 3 ? size : 3;
    for (; length > 1; length--) {
        char completed[] = "\x80\x80\x80\x80";
        int32_t code;
        memcpy(completed, bytes, length);
        if (rille_utf8_decode(&code, completed, 4) > (int)length)
            break;
    }
    return length;
}

size_t rille_utf8_repair(char *text, const char *bytes, size_t size) {
    size_t written = 0;
    for (size_t at = 0; at < size;) {
        size_t valid = rille_utf8_valid_length(bytes + at, size - at);
        memcpy(text + written, bytes + at, valid);
        written += valid;
        at += valid;
        if (at < size) {
            written += rille_utf8_encode(text + written, 0xFFFD);
            at += invalid_length(bytes + at, size - at);
        }
    }
    return written;
}
