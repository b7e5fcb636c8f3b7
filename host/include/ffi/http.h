// HTTP on libcurl's multi interface. A client gathers its sockets behind one descriptor, which Lua watches on the loop,
// so C owns no libuv handle.
#pragma once

#include "ffi/runtime.h"

typedef struct rille_http_client rille_http_client;
typedef struct rille_http_transfer rille_http_transfer;

// Copied by rille_http_start. A NULL string or a zero limit means none.
typedef struct {
    const char *url, *method;
    const char *headers; // each line ends with \n
    const char *body;
    size_t body_size;
    const char *proxy; // empty: none. libcurl obeys no_proxy
    const char *ca_file, *ca_folder;
    long timeout_ms, stall_seconds;
} rille_http_request;

typedef enum {
    RILLE_HTTP_RUNNING,
    RILLE_HTTP_DONE,
    RILLE_HTTP_UNREACHABLE, // no connection was made
    RILLE_HTTP_BROKEN,      // cut off or timed out
    RILLE_HTTP_REFUSED      // a fault that trying again will not mend, such as a bad certificate
} rille_http_state;

// Its pointers are valid until the next call on the client or the transfer.
typedef struct {
    rille_http_state state;
    int status;
    const char *headers, *body; // the body is the part that came since the last rille_http_take
    size_t headers_size, body_size;
    const char *redirect, *failure; // the absolute address of a redirect, and why the transfer failed; or NULL
} rille_http_reply;

int rille_http_client_create(rille_host *host, rille_http_client **result);
// Frees the client's transfers too.
void rille_http_client_free(rille_http_client *client);
int rille_http_client_descriptor(const rille_http_client *client);

// Does the work that is due, without blocking. Call it when the descriptor is readable, and after the milliseconds that
// it returns (-1: never).
int rille_http_client_drive(rille_http_client *client);

int rille_http_start(rille_host *host, rille_http_transfer **result, rille_http_client *client,
                     const rille_http_request *request);
bool rille_http_has_news(const rille_http_transfer *transfer);
void rille_http_take(rille_http_reply *reply, rille_http_transfer *transfer);
// Abandons the transfer if it is still running.
void rille_http_free(rille_http_transfer *transfer);

// A header's date in seconds since 1970; -1 if it is no date.
double rille_http_date(const char *text);
