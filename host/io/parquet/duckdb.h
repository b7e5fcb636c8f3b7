// The part of DuckDB's C API that we call, since conda-forge's library comes with no header. A status of 0 is success.
#pragma once

#include <stdint.h>

typedef struct duckdb_opaque *duckdb_config, *duckdb_database, *duckdb_connection, *duckdb_prepared_statement,
    *duckdb_data_chunk, *duckdb_vector;

typedef struct {
    uint64_t opaque[6];
} duckdb_result;

typedef struct {
    uint64_t opaque[2];
} duckdb_string_t;

int duckdb_create_config(duckdb_config *config);
int duckdb_set_config(duckdb_config config, const char *name, const char *value);
int duckdb_open_ext(const char *path, duckdb_database *database, duckdb_config config, char **error);
int duckdb_connect(duckdb_database database, duckdb_connection *connection);

int duckdb_prepare(duckdb_connection connection, const char *query, duckdb_prepared_statement *statement);
const char *duckdb_prepare_error(duckdb_prepared_statement statement);
int duckdb_bind_varchar(duckdb_prepared_statement statement, uint64_t position, const char *value);
int duckdb_execute_prepared_streaming(duckdb_prepared_statement statement, duckdb_result *result);
const char *duckdb_result_error(duckdb_result *result);

// NULL after the last chunk, and after an error.
duckdb_data_chunk duckdb_fetch_chunk(duckdb_result result);
void duckdb_destroy_data_chunk(duckdb_data_chunk *chunk);
uint64_t duckdb_data_chunk_get_size(duckdb_data_chunk chunk);
duckdb_vector duckdb_data_chunk_get_vector(duckdb_data_chunk chunk, uint64_t column);
void *duckdb_vector_get_data(duckdb_vector vector);
uint32_t duckdb_string_t_length(duckdb_string_t string);
const char *duckdb_string_t_data(duckdb_string_t *string);
