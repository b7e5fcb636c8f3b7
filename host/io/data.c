#include "host/io/data.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host/runtime/host.h"

enum { ROW_LIMIT_MIB = 64 };

int rille_data_create(rille_host *host, rille_data **result, const char *name) {
    rille_data *data = calloc(1, sizeof *data);
    if (data)
        *data = (rille_data){.name = strdup(name), .text = calloc(1, 1), .text_capacity = 1};
    if (!data || !data->name || !data->text) {
        rille_data_free(data);
        return host_fail(host, "%s: out of memory", name);
    }
    *result = data;
    return 0;
}

void rille_data_free(rille_data *data) {
    if (!data)
        return;
    free(data->name);
    free(data->text);
    free(data->rows);
    free(data);
}

int rille_data_append(rille_host *host, rille_data *data, const char *bytes, size_t size) {
    if (data->size + size >= data->text_capacity) {
        size_t capacity = (data->size + size) / 2 * 3 + 2;
        char *text = realloc(data->text, capacity);
        if (!text)
            return host_fail(host, "%s: the file does not fit in memory", data->name);
        data->text = text;
        data->text_capacity = capacity;
    }
    memcpy(data->text + data->size, bytes, size);
    data->size += size;
    data->text[data->size] = 0;
    return 0;
}

const char *rille_data_text(const rille_data *data) {
    return data->text;
}

size_t rille_data_size(const rille_data *data) {
    return data->size;
}

size_t rille_data_count(const rille_data *data) {
    return data->count;
}

const rille_data_row *rille_data_row_at(const rille_data *data, size_t index) {
    return &data->rows[index];
}

size_t data_line_at(rille_data *data, size_t offset) {
    if (offset < data->counted_to)
        data->counted_to = data->breaks_counted = 0;
    size_t breaks = 0;
    for (size_t at = data->counted_to; at < offset; at++)
        breaks += data->text[at] == '\n';
    data->counted_to = offset;
    data->breaks_counted += breaks;
    return data->breaks_counted + 1;
}

int data_fail(rille_host *host, rille_data *data, size_t offset, const char *format, ...) {
    char cause[512];
    va_list values;
    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    return host_fail(host, "%s:%zu: %s", data->name, data_line_at(data, offset), cause);
}

int data_check_size(rille_host *host, rille_data *data, size_t start, size_t end) {
    if (end - start > (size_t)ROW_LIMIT_MIB << 20)
        return data_fail(host, data, start, "the row is larger than the limit of %d MiB", ROW_LIMIT_MIB);
    return 0;
}

int data_add_row(rille_host *host, rille_data *data, size_t start, size_t end) {
    if (data->count == data->row_capacity) {
        size_t capacity = data->count / 2 * 3 + 64;
        rille_data_row *rows = realloc(data->rows, capacity * sizeof *rows);
        if (!rows)
            return data_fail(host, data, start, "the file does not fit in memory");
        data->rows = rows;
        data->row_capacity = capacity;
    }
    data->rows[data->count++] =
        (rille_data_row){.start = start, .line = data_line_at(data, start), .size = (uint32_t)(end - start)};
    return 0;
}

size_t data_skip_bom(const rille_data *data, size_t at) {
    return strncmp(data->text + at, DATA_BOM, 3) == 0 ? at + 3 : at;
}
