// From the bytes that an editor or a spreadsheet saved to UTF-8 with LF line ends.
#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "host/io/data.h"
#include "host/runtime/host.h"

#include "ffi/utf8.h"

// What UTF-16's BOM becomes when it is read in the other byte order.
#define SWAPPED_BOM "\xEF\xBF\xBE"
#define ENCODING_ADVICE "name the file's encoding with --encoding, or convert the file if it is not text"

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

// Appends the bytes as UTF-8. Sets `stray` to the first that the encoding does not have, if there is one.
static int append_converted(rille_host *host, const char **stray, rille_data *data, iconv_t converter, char *bytes,
                            size_t unread) {
    for (bool is_end = false; !is_end;) {
        char buffer[65536];
        char *to = buffer;
        size_t room = sizeof buffer;
        // A last call with no input gives the letter that some encodings hold back, in case an accent follows.
        is_end = unread == 0;
        if (iconv(converter, is_end ? NULL : &bytes, &unread, &to, &room) == (size_t)-1 && errno != E2BIG) {
            *stray = bytes;
            unread = 0;
        }
        if (rille_data_append(host, data, buffer, sizeof buffer - room) < 0)
            return -1;
    }
    return 0;
}

// Replaces the text with `bytes`, which are in the converter's encoding.
static int convert(rille_host *host, rille_data *data, iconv_t converter, const char *encoding, char *bytes) {
    size_t size = data->size;
    data->text = NULL;
    data->size = data->text_capacity = 0;
    const char *stray = NULL;
    if (append_converted(host, &stray, data, converter, bytes, size) < 0)
        return -1;
    bool lost_bom = strncmp(bytes, DATA_BOM, 3) == 0 && data_skip_bom(data, 0) == 0;
    if (lost_bom || strncmp(data->text, SWAPPED_BOM, 3) == 0)
        return data_fail(host, data, 0, "the file starts with the BOM of %s, so it is not %s; check --encoding",
                         lost_bom ? "UTF-8" : "the other byte order", encoding);
    unify_line_ends(data);
    if (stray)
        return data_fail(host, data, data->size, "the text is not %s from byte 0x%02X on; check --encoding", encoding,
                         (unsigned char)*stray);
    return 0;
}

static int decode(rille_host *host, rille_data *data, const char *encoding) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return host_fail(host, "%s: unknown encoding \"%s\"; `iconv -l` lists the names that --encoding takes",
                         data->name, encoding);
    char *bytes = data->text;
    int status = convert(host, data, converter, encoding, bytes);
    free(bytes);
    iconv_close(converter);
    return status;
}

int rille_data_normalize(rille_host *host, rille_data *data, const char *encoding) {
    if (!encoding)
        unify_line_ends(data);
    else if (decode(host, data, encoding) < 0)
        return -1;
    size_t before_zero = strlen(data->text);
    size_t valid = rille_utf8_valid_length(data->text, before_zero);
    if (valid < before_zero)
        return data_fail(host, data, valid,
                         "byte 0x%02X is not UTF-8; " ENCODING_ADVICE ", such as windows-1250, GBK or UTF-16",
                         (unsigned char)data->text[valid]);
    if (before_zero < data->size)
        return data_fail(host, data, before_zero,
                         "a zero byte: the file is damaged, is not JSON Lines, JSON, CSV or TSV, or is in UTF-16 or "
                         "UTF-32; if so, " ENCODING_ADVICE ", such as UTF-16LE");
    return 0;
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
