// From the bytes that an editor or a spreadsheet saved to UTF-8 with LF line ends.
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "host/io/data.h"
#include "host/runtime/host.h"

#include "ffi/utf8.h"

// Western languages do not put this many accented letters or signs in a row; other scripts do.
enum { FOREIGN_RUN = 5 };

// UTF-16 and UTF-32 are known by their BOM, or by the zeros around an ASCII first character.
static const char *wide_encoding(const unsigned char *b, size_t size) {
    if (size < 2)
        return NULL;
    if ((b[0] == 0xFF && b[1] == 0xFE) || (b[0] && !b[1]))
        return size >= 4 && !b[2] && !b[3] ? "UTF-32LE" : "UTF-16LE";
    if ((b[0] == 0xFE && b[1] == 0xFF) || (!b[0] && b[1]))
        return "UTF-16BE";
    return size >= 4 && !b[0] && !b[1] && b[3] ? "UTF-32BE" : NULL;
}

static int convert(rille_host *host, rille_data *data, const char *encoding) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return host_fail(host, "%s: this system cannot read %s; save the file as UTF-8", data->name, encoding);
    size_t capacity = 3 * data->size + 1, unread = data->size, room = capacity - 1;
    char *text = malloc(capacity), *from = data->text, *to = text;
    if (text)
        iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
    if (!text)
        return host_fail(host, "%s: the file does not fit in memory", data->name);
    free(data->text);
    *to = 0;
    data->text = text;
    data->size = (size_t)(to - text);
    data->text_capacity = capacity;
    return unread ? data_fail(host, data, data->size, "the text is neither UTF-8 nor valid %s; save the file as UTF-8",
                              encoding)
                  : 0;
}

// For text that is not UTF-8. A valid UTF-8 character in it means damage or a mixture, not an older encoding, unless it
// starts with the byte of one of these letters: before a closing quote or a no-break space, they form one by chance.
static bool looks_western(const rille_data *data) {
    static const char word_endings[] = "\xDF\xE0\xE8\xE9"; // ß à è é
    const char *text = data->text;
    int run = 0;
    for (size_t at = 0; at < data->size; at++) {
        if ((unsigned char)text[at] < 0x80) {
            run = 0;
            continue;
        }
        run += run == 0 || text[at] != text[at - 1]; // a rule of dashes is no word
        size_t left = data->size - at;
        bool is_utf8 = rille_utf8_valid_length(text + at, left < 4 ? left : 4) > 0;
        if (run == FOREIGN_RUN || (is_utf8 && !strchr(word_endings, text[at])))
            return false;
    }
    return true;
}

static void unify_line_ends(rille_data *data) {
    char *text = data->text;
    size_t size = 0, at = 0;
    while (data_skip_bom(data, at) != at)
        at += 3;
    for (; at < data->size; at++) {
        char c = text[at];
        if (c == '\r') {
            c = '\n';
            // CR CR LF is what comes of writing CRLF through a text stream on Windows.
            at += text[at + 1] == '\n' ? 1 : text[at + 1] == '\r' && text[at + 2] == '\n' ? 2 : 0;
        }
        text[size++] = c;
    }
    // Old Windows programs end a file with Ctrl-Z.
    size -= size > 0 && text[size - 1] == '\x1A';
    text[size] = 0;
    data->size = size;
}

int rille_data_normalize(rille_host *host, rille_data *data) {
    const char *wide = wide_encoding((const unsigned char *)data->text, data->size);
    if (wide && convert(host, data, wide) < 0)
        return -1;
    bool says_utf8 = data_skip_bom(data, 0) > 0;
    unify_line_ends(data);
    if (strlen(data->text) < data->size)
        return data_fail(host, data, strlen(data->text),
                         "a zero byte: the file is damaged, or is not JSON Lines, JSON, CSV or TSV");
    size_t valid = rille_utf8_valid_length(data->text, data->size);
    if (valid == data->size)
        return 0;
    if (says_utf8 || !looks_western(data))
        return data_fail(host, data, valid,
                         "byte 0x%02X is not UTF-8, and the file is not all Windows-1252 either; save it as UTF-8",
                         (unsigned char)data->text[valid]);
    return convert(host, data, "WINDOWS-1252") < 0 ? -1 : 1;
}

size_t rille_data_fold(char *folded, size_t capacity, const char *name, size_t size) {
    utf8proc_uint8_t *text = NULL;
    utf8proc_ssize_t length = utf8proc_map((const utf8proc_uint8_t *)name, (utf8proc_ssize_t)size, &text,
                                           UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
    size_t written = length > 0 && (size_t)length <= capacity ? (size_t)length : 0;
    if (written)
        memcpy(folded, text, written);
    free(text);
    return written;
}
