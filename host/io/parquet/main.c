// Usage: rille-parquet FILE <QUERY
// Runs a query in DuckDB with the file as $1, and prints its one column, of text that is never null, a row to a line.
//
// This plug-in is a program, so that a damaged file cannot crash the trainer, and because DuckDB needs a newer
// libstdc++ than the one that oneDNN or an application may have loaded.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host/io/parquet/duckdb.h"

static const char *const SETTINGS[][2] = {
    {"autoinstall_known_extensions", "false"},
    {"autoload_known_extensions", "false"},
    {"enable_external_file_cache", "false"}, // each byte is read once
    {"temp_directory", ""},                  // nothing spills into the working folder
    {"threads", "1"},                        // rows come in order, so more would only wait
};

// The process's end frees all that DuckDB holds.
static _Noreturn void fail(const char *cause) {
    fprintf(stderr, "%s\n", cause);
    _Exit(1);
}

static duckdb_connection open_database(void) {
    duckdb_config config;
    duckdb_database database;
    duckdb_connection connection;
    char *cause = NULL;
    int status = duckdb_create_config(&config);
    for (size_t i = 0; i < sizeof SETTINGS / sizeof *SETTINGS; i++)
        status = status || duckdb_set_config(config, SETTINGS[i][0], SETTINGS[i][1]);
    if (status || duckdb_open_ext(NULL, &database, config, &cause) || duckdb_connect(database, &connection))
        fail(cause ? cause : "DuckDB does not start");
    return connection;
}

static void print_rows(duckdb_result *result) {
    for (duckdb_data_chunk chunk; (chunk = duckdb_fetch_chunk(*result)); duckdb_destroy_data_chunk(&chunk)) {
        duckdb_string_t *rows = duckdb_vector_get_data(duckdb_data_chunk_get_vector(chunk, 0));
        for (uint64_t i = 0, count = duckdb_data_chunk_get_size(chunk); i < count; i++) {
            fwrite(duckdb_string_t_data(&rows[i]), 1, duckdb_string_t_length(rows[i]), stdout);
            putchar('\n');
        }
    }
    if (duckdb_result_error(result))
        fail(duckdb_result_error(result));
    if (fflush(stdout) != 0 || ferror(stdout))
        fail(strerror(errno));
}

int main(int count, char **arguments) {
    char *query = NULL;
    size_t capacity = 0;
    if (count != 2 || getdelim(&query, &capacity, 0, stdin) < 0)
        fail("usage: rille-parquet FILE <QUERY");
    // DuckDB would take the file's own name for a pattern or a URL, and folders such as a=1 for columns.
    int descriptor = open(arguments[1], O_RDONLY);
    if (descriptor < 0)
        fail(strerror(errno));
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);

    duckdb_prepared_statement statement;
    duckdb_result result;
    if (duckdb_prepare(open_database(), query, &statement))
        fail(duckdb_prepare_error(statement));
    if (duckdb_bind_varchar(statement, 1, path))
        fail("the query has no $1");
    if (duckdb_execute_prepared_streaming(statement, &result))
        fail(duckdb_result_error(&result));
    print_rows(&result);
    _Exit(0);
}
