// The HTTP server, librille_server.so, on libmicrohttpd. It has no thread: it gathers its sockets behind one
// descriptor, which Lua watches on the loop.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct rille_server rille_server;

// A request and its response. Its connection rests after the headers, and again after the body, until it is told more.
typedef struct {
    const char *method, *path; // valid until it is closed
    const char *body;
    size_t body_size; // all that came, though no more than the limit is kept
    bool has_body;    // the whole
    bool has_left;    // the client has hung up
    bool is_closed;   // its connection is done with it
} rille_exchange;

// Listens on a numeric address, and sets the port if that is 0. On failure it returns NULL and leaves errno.
rille_server *rille_server_open(const char *address, int *port, size_t most_body_bytes, unsigned idle_seconds);
// Frees its exchanges too.
void rille_server_close(rille_server *server);
int rille_server_descriptor(const rille_server *server);

// Does the work that is due, without blocking. Call it when the descriptor is readable, after any call on an exchange,
// and after the milliseconds that it returns (-1: never).
int rille_server_drive(rille_server *server);
// An exchange that is new or has changed; NULL if there is none. Each must be given to rille_server_finish once.
rille_exchange *rille_server_next(rille_server *server);

// NULL if the request lacks it, or is closed.
const char *rille_server_header(rille_exchange *shown, const char *name);
// A second descriptor of its socket, or -1.
int rille_server_copy_socket(rille_exchange *shown);
void rille_server_read_body(rille_exchange *shown);
// `headers` has names and values in turn, and then NULL. A size of -1 makes a stream.
void rille_server_respond(rille_exchange *shown, unsigned status, const char **headers, int64_t size);
void rille_server_write(rille_exchange *shown, const char *bytes, size_t size);
// Gives the exchange up. Unless its response is whole, the connection is cut.
void rille_server_finish(rille_exchange *shown, bool is_whole);
