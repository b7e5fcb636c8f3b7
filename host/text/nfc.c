#include "host/text/nfc.h"

// Characters that pass through untouched and that nothing moves across. The `tokenizers` library normalizes by
// Unicode 9, so these are the later combining marks and the later scripts that compose. U+11A7 is here because
// utf8proc mistakes it for a Hangul final consonant and drops it.
static const struct {
    int32_t first, last;
} inert[] = {
    {0x5C8, 0x5C9},     {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},   {0x1715, 0x1715},
    {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF}, {0x10D00, 0x10D8F},
    {0x10E80, 0x10FAF}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113FF}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11900, 0x11AAF}, {0x11D00, 0x11F5F}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F},
    {0x16FF0, 0x16FF1}, {0x1D127, 0x1D128}, {0x1D250, 0x1D281}, {0x1E08F, 0x1E6FF},
};

static const utf8proc_option_t OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE;
enum { LONGEST_DECOMPOSITION = 4 };

static bool is_inert(int32_t point) {
    for (size_t i = 0; i < sizeof inert / sizeof *inert && inert[i].first <= point; i++) {
        if (point <= inert[i].last)
            return true;
    }
    return false;
}

static uint64_t combining_class(int32_t point) {
    return (uint64_t)utf8proc_get_property(point)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

// A stable sort by combining class. utf8proc's own takes quadratic time on a long run of marks.
static bool sort_marks(int32_t *marks, size_t count) {
    uint64_t *keys = malloc(count * sizeof *keys);
    if (!keys)
        return false;
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << 56 | (uint64_t)i << 24 | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & 0xFFFFFF);
    free(keys);
    return true;
}

// Orders and composes the decomposed code points, and moves them to `result` as UTF-8.
static bool flush(text_buffer *result, text_buffer *decomposed) {
    int32_t *points = (int32_t *)decomposed->data;
    size_t count = decomposed->size / sizeof *points;
    if (count == 0)
        return true;
    decomposed->size = 0;
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(points[end]) != 0)
            end++;
        if (end - start > 1 && !sort_marks(points + start, end - start))
            return false;
    }
    count = (size_t)utf8proc_normalize_utf32(points, (utf8proc_ssize_t)count, OPTIONS);
    if (!text_reserve(result, 4 * count))
        return false;
    for (size_t i = 0; i < count; i++)
        result->size += utf8proc_encode_char(points[i], (uint8_t *)result->data + result->size);
    return true;
}

static bool decompose(text_buffer *decomposed, int32_t point) {
    int32_t parts[LONGEST_DECOMPOSITION];
    utf8proc_ssize_t count = utf8proc_decompose_char(point, parts, LONGEST_DECOMPOSITION, OPTIONS, NULL);
    return text_append(decomposed, parts, (size_t)count * sizeof *parts);
}

// All characters below U+0300 are in normal form and combine with nothing before them. Their bytes are below 0xCC.
static bool is_plainly_normal(text_span text) {
    for (size_t i = 0; i < text.size; i++) {
        if ((uint8_t)text.data[i] >= 0xCC)
            return false;
    }
    return true;
}

bool nfc_normalize(text_buffer *result, text_span text) {
    result->size = 0;
    if (is_plainly_normal(text))
        return text_append(result, text.data, text.size);

    text_buffer decomposed = {0};
    bool ok = true;
    for (size_t offset = 0; ok && offset < text.size;) {
        size_t start = offset;
        int32_t point = text_next(text, &offset);
        if (is_inert(point))
            ok = flush(result, &decomposed) && text_append(result, text.data + start, offset - start);
        else
            ok = decompose(&decomposed, point);
    }
    ok = ok && flush(result, &decomposed);
    free(decomposed.data);
    return ok;
}
