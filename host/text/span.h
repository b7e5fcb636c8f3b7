// Borrowed and owned runs of bytes, and steps through UTF-8.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "host/runtime/host.h"

typedef struct {
    const char *data;
    size_t size;
} text_span;

// Zeroed, it is empty. The owner frees `data`.
typedef struct {
    char *data;
    size_t size, capacity;
} text_buffer;

static inline int text_no_memory(rille_host *host) {
    host_fail(host, "the tokenizer ran out of memory");
    return -1;
}

static inline text_span text_slice(text_span text, size_t start, size_t end) {
    return (text_span){text.data + start, end - start};
}

static inline text_span text_view(const text_buffer *buffer) {
    return (text_span){buffer->data, buffer->size};
}

// The precision for "%.*s" that keeps a message short and ends on a whole character.
static inline int text_shown(text_span text) {
    size_t size = text.size < 80 ? text.size : 80;
    while (size > 0 && size < text.size && (text.data[size] & 0xC0) == 0x80)
        size--;
    return (int)size;
}

// Makes room for `size` more bytes and returns where they go, or NULL if memory has run out.
static inline void *text_reserve(text_buffer *buffer, size_t size) {
    if (!buffer->data || size > buffer->capacity - buffer->size) {
        size_t capacity = 2 * buffer->size + size + 64;
        char *data = realloc(buffer->data, capacity);
        if (!data)
            return NULL;
        buffer->data = data;
        buffer->capacity = capacity;
    }
    return buffer->data + buffer->size;
}

static inline bool text_append(text_buffer *buffer, const void *data, size_t size) {
    void *room = text_reserve(buffer, size);
    if (!room)
        return false;
    memcpy(room, data, size);
    buffer->size += size;
    return true;
}

static inline bool text_append_character(text_buffer *buffer, int32_t point) {
    uint8_t bytes[4];
    return text_append(buffer, bytes, (size_t)utf8proc_encode_char(point, bytes));
}

// The code point at `*offset` in valid UTF-8. Moves the offset past it.
static inline int32_t text_next(text_span text, size_t *offset) {
    int32_t point = (uint8_t)text.data[*offset];
    if (point < 0x80)
        *offset += 1;
    else
        *offset += utf8proc_iterate((const uint8_t *)text.data + *offset, (ssize_t)(text.size - *offset), &point);
    return point;
}

// The code point that ends at `*offset` in valid UTF-8. Moves the offset to its start.
static inline int32_t text_previous(text_span text, size_t *offset) {
    do {
        *offset -= 1;
    } while ((text.data[*offset] & 0xC0) == 0x80);
    size_t start = *offset;
    return text_next(text, &start);
}
