// A data file's text, and where each of its rows lies. Offsets and row indices count from 0, lines from 1.
#pragma once

#include "ffi/runtime.h"

typedef struct rille_data rille_data;

enum { RILLE_DATA_COLUMN_LIMIT = 100000 };

typedef struct {
    size_t start, line;
    uint32_t size;
    bool has_new_column; // JSON only: it has a key that no row above has
} rille_data_row;

// `name` starts every message.
int rille_data_create(rille_host *host, rille_data **result, const char *name);
void rille_data_free(rille_data *data);
int rille_data_append(rille_host *host, rille_data *data, const char *bytes, size_t size);

// Replaces the bytes, which are in gzip's format, with what they hold. After a failure the data can only be freed.
int rille_data_gunzip(rille_host *host, rille_data *data);

// Turns the bytes into UTF-8 with LF line ends and no BOM. `encoding` is a name for iconv, or NULL for UTF-8. After a
// failure the data can only be freed.
int rille_data_normalize(rille_host *host, rille_data *data, const char *encoding);

// Writes a column's name with no case and with plain spaces. Returns the size; 0 if it is not UTF-8 or does not fit.
size_t rille_data_fold(char *folded, size_t capacity, const char *name, size_t size);

const char *rille_data_text(const rille_data *data);
size_t rille_data_size(const rille_data *data);
size_t rille_data_count(const rille_data *data);
const rille_data_row *rille_data_row_at(const rille_data *data, size_t index);

// Finds and checks the objects of a JSON array, or of JSON Lines.
int rille_data_index_json(rille_host *host, rille_data *data);

typedef struct {
    char separator;
    bool quotes; // false: a quote is a character like any other
    bool padded; // spaces around a cell are not part of it
} rille_csv_dialect;

typedef struct {
    size_t start, size; // the content, in which a quoted cell's own quotes are still doubled
    size_t next;        // where the next cell or row starts
    bool quoted, ends_row;
} rille_csv_cell;

// Reads the cell at offset `at`. Returns NULL, or what is wrong with its quotes.
const char *rille_csv_read_cell(rille_csv_cell *cell, const rille_data *data, const rille_csv_dialect *dialect,
                                size_t at);

// Finds and checks the rows from offset `first` on, less the header if one is there. Each needs `needed` cells, and may
// fill no more than `width`. Sets `used[j]`, of `width` entries, where some row fills column j.
int rille_data_index_csv(rille_host *host, bool *used, rille_data *data, const rille_csv_dialect *dialect, size_t first,
                         bool has_header, size_t needed, size_t width);
