// Cells and rows of CSV and TSV, as in RFC 4180. A quote inside a cell that does not start with one is plain text.
#include <string.h>

#include "host/io/data.h"

static bool ends_cell(char c, const rille_csv_dialect *dialect) {
    return c == dialect->separator || c == '\n' || c == 0;
}

static size_t skip_spaces(const char *text, size_t at) {
    while (text[at] == ' ')
        at++;
    return at;
}

const char *rille_csv_read_cell(rille_csv_cell *cell, const rille_data *data, const rille_csv_dialect *dialect,
                                size_t at) {
    const char *text = data->text;
    if (dialect->padded)
        at = skip_spaces(text, at);
    cell->quoted = dialect->quotes && text[at] == '"';
    cell->start = at += cell->quoted;
    if (cell->quoted) {
        while (text[at] && (text[at] != '"' || text[at + 1] == '"'))
            at += text[at] == '"' ? 2 : 1;
        if (!text[at])
            return "a quote is never closed";
        cell->size = at - cell->start;
        at = skip_spaces(text, at + 1);
        if (!ends_cell(text[at], dialect))
            return "text follows the closing quote of a cell";
    } else {
        while (!ends_cell(text[at], dialect))
            at++;
        cell->size = at - cell->start;
        while (dialect->padded && cell->size > 0 && text[cell->start + cell->size - 1] == ' ')
            cell->size--;
    }
    cell->ends_row = text[at] != dialect->separator;
    cell->next = at + (text[at] != 0);
    return NULL;
}

typedef struct {
    size_t end, next;
    size_t cells, last_filled; // the last cell that is more than white space, from 1
} csv_row;

static int read_row(rille_host *host, csv_row *row, bool *used, size_t width, rille_data *data,
                    const rille_csv_dialect *dialect, size_t start) {
    *row = (csv_row){.next = start};
    rille_csv_cell cell = {0};
    while (!cell.ends_row) {
        const char *fault = rille_csv_read_cell(&cell, data, dialect, row->next);
        if (fault)
            return data_fail(host, data, cell.start,
                             "%s; a cell that holds quotes goes in quotes, with its own doubled: \"say \"\"hi\"\"\"",
                             fault);
        row->next = cell.next;
        row->cells++;
        size_t blank = 0;
        while (blank < cell.size && strchr(" \t\n", data->text[cell.start + blank]))
            blank++;
        if (blank < cell.size) {
            row->last_filled = row->cells;
            if (row->cells <= width)
                used[row->cells - 1] = true;
        }
    }
    row->end = row->next - (row->next > start && data->text[row->next - 1] == '\n');
    return data_check_size(host, data, start, row->end);
}

static int fail_on_width(rille_host *host, rille_data *data, size_t start, size_t cells, size_t expected,
                         bool has_header) {
    const char *advice = cells > expected ? "; a cell that holds the separator goes in quotes" : "";
    if (!has_header)
        return data_fail(host, data, start, "the row has %zu cell%s but --columns names %zu%s", cells,
                         cells == 1 ? "" : "s", expected, advice);
    if (cells < expected)
        return data_fail(host, data, start, "the row has only %zu of the header's %zu cells", cells, expected);
    return data_fail(host, data, start, "the row has %zu cells but the header has %zu%s%s", cells, expected, advice,
                     data->count ? "" : ". If this row is the header, delete the lines above it");
}

int rille_data_index_csv(rille_host *host, bool *used, rille_data *data, const rille_csv_dialect *dialect, size_t first,
                         bool has_header, size_t needed, size_t width) {
    data->count = 0;
    csv_row row = {.end = first, .next = first};
    if (has_header && read_row(host, &row, NULL, 0, data, dialect, first) < 0)
        return -1;
    size_t header_size = row.end - first;
    while (row.next < data->size) {
        size_t start = data_skip_bom(data, row.next);
        if (read_row(host, &row, used, width, data, dialect, start) < 0)
            return -1;
        // Joined files repeat their header. In a single column, such a line could as well be a value.
        bool is_header = needed > 1 && row.end - start == header_size &&
                         memcmp(data->text + start, data->text + first, header_size) == 0;
        if (row.last_filled == 0 || is_header)
            continue;
        if (row.cells < needed)
            return fail_on_width(host, data, start, row.cells, needed, has_header);
        if (row.last_filled > width)
            return fail_on_width(host, data, start, row.cells, width, has_header);
        if (data_add_row(host, data, start, row.end) < 0)
            return -1;
    }
    return 0;
}
