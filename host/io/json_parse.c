#include "host/io/json_parse.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Doubles hold every integer of EXACT_DIGITS digits exactly, and every one of FINITE_DIGITS digits roughly.
enum { EXACT_DIGITS = 15, FINITE_DIGITS = 308 };

// Copies JSON text into the marked form that json_parse.h describes.
typedef struct {
    const char *text;
    size_t size, read;
    char *copy;
    size_t written;
    bool in_string;
    int depth;
} marker;

static void emit(marker *m, const char *bytes, size_t count) {
    memcpy(m->copy + m->written, bytes, count);
    m->written += count;
}

static void pass(marker *m, size_t count) {
    emit(m, m->text + m->read, count);
    m->read += count;
}

static size_t skip(const marker *m, size_t at, const char *set) {
    while (at < m->size && m->text[at] && strchr(set, m->text[at]))
        at++;
    return at;
}

static void mark_escape(marker *m) {
    const char *escape = m->text + m->read;
    size_t left = m->size - m->read;
    if (left >= 6 && memcmp(escape, "\\u000", 5) == 0 && (escape[5] == '0' || escape[5] == '1')) {
        emit(m, "\\u0001", 6);
        m->read += 5;
        pass(m, 1);
    } else {
        pass(m, left >= 2 ? 2 : 1);
    }
}

static void mark_number(marker *m) {
    size_t first_digit = m->read + (m->text[m->read] == '-');
    size_t digits_end = skip(m, first_digit, "0123456789");
    size_t end = skip(m, digits_end, "0123456789.eE+-");
    size_t digits = digits_end - first_digit;
    bool is_long = end == digits_end && digits > EXACT_DIGITS && digits <= FINITE_DIGITS && m->text[first_digit] != '0';
    size_t next = skip(m, end, " \t\r\n");
    // In quotes, a number would pass for a key.
    bool quoted = is_long && (next == m->size || m->text[next] != ':');
    if (quoted)
        emit(m, "\"\\u0001#", 8);
    pass(m, end - m->read);
    if (quoted)
        emit(m, "\"", 1);
}

// Stops at the end of the text, where nesting is too deep, or once the copy has `limit` bytes.
static void mark(marker *m, size_t limit) {
    while (m->read < m->size && m->written < limit && m->depth <= JSON_DEPTH_LIMIT) {
        char c = m->text[m->read];
        if (m->in_string && c == '\\') {
            mark_escape(m);
        } else if (!m->in_string && (c == '-' || (c >= '0' && c <= '9'))) {
            mark_number(m);
        } else {
            if (c == '"')
                m->in_string = !m->in_string;
            else if (!m->in_string)
                m->depth += (c == '[' || c == '{') - (c == ']' || c == '}');
            m->copy[m->written++] = m->text[m->read++];
        }
    }
}

// Places the fault at the last of the first `read` bytes.
static json_t *fail(json_fault *fault, const char *text, size_t read, const char *cause) {
    *fault = (json_fault){.line = 1};
    for (size_t at = 0; at < read; at++) {
        if (at > 0 && text[at - 1] == '\n') {
            fault->line++;
            fault->column = 0;
        }
        fault->column += ((unsigned char)text[at] & 0xC0) != 0x80;
    }
    fault->column += fault->column == 0;
    snprintf(fault->cause, sizeof fault->cause, "%s", cause);
    return NULL;
}

static const char *cause_of(const json_error_t *error) {
    if (json_error_code(error) == json_error_invalid_utf8)
        return "the text is not valid UTF-8";
    if (strstr(error->text, "near 'NaN'") || strstr(error->text, "near 'Infinity'"))
        return "JSON has no NaN or Infinity; write null or a finite number";
    if (strstr(error->text, "near '''"))
        return "JSON strings take double quotes, not single ones";
    return error->text;
}

json_t *json_parse(json_fault *fault, const char *text, size_t size, size_t flags) {
    if (size > JSON_SIZE_LIMIT)
        return fail(fault, text, 0, "the text is larger than the limit of 1 GiB");
    // Marking adds 9 bytes to a long integer and 1 to an escape, so the copy is less than twice the size.
    char *copy = malloc(2 * size + 1);
    if (!copy)
        return fail(fault, text, 0, "out of memory");
    marker whole = {.text = text, .size = size, .copy = copy};
    marker to_fault = whole;
    mark(&whole, SIZE_MAX);

    json_error_t error;
    json_t *tree = json_loadb(copy, whole.written, JSON_DECODE_ANY | flags, &error);
    if (!tree && whole.depth > JSON_DEPTH_LIMIT && json_error_code(&error) == json_error_premature_end_of_input) {
        fail(fault, text, whole.read, "nested deeper than the limit of 1000");
    } else if (!tree) {
        mark(&to_fault, (size_t)error.position);
        fail(fault, text, to_fault.read, cause_of(&error));
    }
    free(copy);
    return tree;
}
