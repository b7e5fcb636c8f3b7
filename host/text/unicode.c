#include "ffi/unicode.h"

#include <utf8proc.h>

const char *rille_unicode_category(int32_t code) {
    return utf8proc_category_string(code);
}

int32_t rille_unicode_lower(int32_t code) {
    return utf8proc_tolower(code);
}

int32_t rille_unicode_upper(int32_t code) {
    return utf8proc_toupper(code);
}

int32_t rille_unicode_title(int32_t code) {
    return utf8proc_totitle(code);
}

int rille_unicode_fold(int32_t folded[3], int32_t code) {
    utf8proc_ssize_t count = utf8proc_decompose_char(code, folded, 3, UTF8PROC_CASEFOLD, NULL);
    if (count >= 1 && count <= 3)
        return (int)count;
    folded[0] = code;
    return 1;
}
