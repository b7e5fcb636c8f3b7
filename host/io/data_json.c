// Rows of JSON Lines and of JSON arrays. Each is parsed by itself, so no tree of the whole file is ever held.
#include <string.h>

#include "host/io/data.h"
#include "host/io/json_parse.h"
#include "host/runtime/host.h"

static size_t skip_space(const rille_data *data, size_t at) {
    return data_skip_bom(data, at + strspn(data->text + at, " \t\n"));
}

// Where the brackets that open at `at` close; in bad JSON, somewhere past the fault. A line of JSON Lines that was cut
// short must not take the rest of the file with it, so a line that starts an object right after a value ends the row.
static size_t object_end(const char *text, size_t at) {
    bool in_string = false;
    for (size_t depth = 0; text[at]; at++) {
        char c = text[at];
        if (c == '\n' && (in_string || (text[at + 1] == '{' && !strchr(",:[ \t\n", text[at - 1]))))
            return at + in_string;
        if (c == '"')
            in_string = !in_string;
        else if (in_string)
            at += c == '\\' && text[at + 1];
        else if (c == '{' || c == '[')
            depth++;
        else if ((c == '}' || c == ']') && --depth == 0)
            return at + 1;
    }
    return at;
}

static int report(rille_host *host, rille_data *data, size_t start, json_fault *fault) {
    // A line of JSON Lines that was cut short shows its fault only on the next line, which is not to blame.
    size_t line_size = strcspn(data->text + start, "\n");
    char after = data->text[skip_space(data, start + line_size)];
    if (fault->line > 1 && (after == '{' || after == 0) && data->text[start + line_size - 1] != '[')
        json_decref(json_parse(fault, data->text + start, line_size, 0));
    for (size_t at = start; fault->line == 1 && at > 0 && data->text[at - 1] != '\n'; at--)
        fault->column += ((unsigned char)data->text[at - 1] & 0xC0) != 0x80;
    return host_fail(host, "%s:%zu:%zu: invalid JSON: %s", data->name, data_line_at(data, start) + fault->line - 1,
                     fault->column, fault->cause);
}

// Adds the row at `*at` and moves past it. The keys of `columns` are those of the rows so far.
static int index_row(rille_host *host, rille_data *data, json_t *columns, size_t *at) {
    size_t start = *at;
    if (data->text[start] != '{') {
        size_t shown = strcspn(data->text + start, "\n");
        return data_fail(host, data, start, "a row must be a JSON object, as in {\"prompt\": \"...\"}; found %.*s",
                         shown < 40 ? (int)shown : 40, data->text + start);
    }
    *at = object_end(data->text, start);
    if (data_check_size(host, data, start, *at) < 0)
        return -1;
    json_fault fault;
    json_t *row = json_parse(&fault, data->text + start, *at - start, JSON_REJECT_DUPLICATES);
    if (!row)
        return report(host, data, start, &fault);
    int status = data_add_row(host, data, start, *at);
    for (void *member = json_object_iter(row); member && status == 0; member = json_object_iter_next(row, member)) {
        const char *key = json_object_iter_key(member);
        if (!json_object_get(columns, key)) {
            data->rows[data->count - 1].has_new_column = true;
            json_object_set_new_nocheck(columns, key, json_null());
        }
        if (json_object_size(columns) > RILLE_DATA_COLUMN_LIMIT)
            status = data_fail(host, data, start, "the rows so far have more columns than the limit of %d",
                               RILLE_DATA_COLUMN_LIMIT);
    }
    json_decref(row);
    return status;
}

static int index_rows(rille_host *host, rille_data *data, json_t *columns) {
    const char *text = data->text;
    size_t at = skip_space(data, 0);
    bool is_array = text[at] == '[';
    at = skip_space(data, at + is_array);
    while (text[at] && !(is_array && text[at] == ']')) {
        if (index_row(host, data, columns, &at) < 0)
            return -1;
        at = skip_space(data, at);
        if (text[at] == ',')
            at = skip_space(data, at + 1);
    }
    if (is_array && !text[at])
        return data_fail(host, data, at - 1, "the array is never closed; the file may have been cut short");
    at = skip_space(data, at + is_array);
    return text[at] ? data_fail(host, data, at, "text follows the end of the array") : 0;
}

int rille_data_index_json(rille_host *host, rille_data *data) {
    data->count = 0;
    json_t *columns = json_object();
    int status = columns ? index_rows(host, data, columns) : host_fail(host, "%s: out of memory", data->name);
    json_decref(columns);
    return status;
}
