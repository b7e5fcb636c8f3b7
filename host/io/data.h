// What the parts of the data loader share.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ffi/data.h"

#define DATA_BOM "\xEF\xBB\xBF"

struct rille_data {
    char *name;
    char *text; // followed by a zero byte, which is its only one once it is normalized
    size_t size, text_capacity;
    rille_data_row *rows;
    size_t count, row_capacity;
    size_t counted_to, breaks_counted; // where data_line_at last stopped
};

// The line of an offset. Calls with rising offsets take linear time in all.
size_t data_line_at(rille_data *data, size_t offset);

// host_fail with the file's name and the line of `offset` in front.
int data_fail(rille_host *host, rille_data *data, size_t offset, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

// Fails if the row from `start` up to `end` is too large.
int data_check_size(rille_host *host, rille_data *data, size_t start, size_t end);

// Notes a row whose size was checked.
int data_add_row(rille_host *host, rille_data *data, size_t start, size_t end);

// The offset after the BOM at `at`, or `at`. Files that were joined have one where each began.
size_t data_skip_bom(const rille_data *data, size_t at);
