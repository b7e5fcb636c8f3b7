#include <errno.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ffi/server.h"

enum { EVENTS_PER_DRIVE = 64, BLOCK_BYTES = 16 << 10, LONGEST_SLEEP_MS = 60000, SECONDS_AFTER_HANG_UP = 1 };

// No response can be sent in the middle of a body. One of unannounced length is read to this many times the limit, so
// that its client hears why it is refused.
enum { DISCARDED_LIMITS = 16 };

typedef struct {
    char *bytes;
    size_t size, capacity;
} buffer;

// A connection's client.
typedef struct {
    struct MHD_Connection *connection;
    struct exchange *exchange; // the one under way, if any
    bool has_left;
} client;

typedef struct exchange {
    rille_exchange shown;
    LIST_ENTRY(exchange) link;
    TAILQ_ENTRY(exchange) news_link;
    rille_server *server;
    struct MHD_Connection *connection;
    struct MHD_Response *response;
    unsigned status;
    buffer input, output;
    size_t sent; // of the output
    bool is_reading, is_suspended, has_news, is_finished, is_cut;
} exchange;

struct rille_server {
    struct MHD_Daemon *daemon;
    int events; // an epoll descriptor, with the daemon's, and every socket for its hang-up
    size_t most_body_bytes;
    LIST_HEAD(, exchange) exchanges;
    TAILQ_HEAD(, exchange) news;
};

static bool append(buffer *b, const char *bytes, size_t size) {
    if (b->size + size >= b->capacity) {
        size_t capacity = 2 * (b->size + size) + 1;
        char *larger = realloc(b->bytes, capacity);
        if (!larger)
            return false;
        b->bytes = larger;
        b->capacity = capacity;
    }
    memcpy(b->bytes + b->size, bytes, size);
    b->size += size;
    return true;
}

static void announce(exchange *e) {
    if (!e->has_news && !e->is_finished) {
        e->has_news = true;
        TAILQ_INSERT_TAIL(&e->server->news, e, news_link);
    }
}

static int socket_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static client *client_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

static void on_connection(void *owner, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode change) {
    int events = ((rille_server *)owner)->events;
    if (change == MHD_CONNECTION_NOTIFY_CLOSED) {
        epoll_ctl(events, EPOLL_CTL_DEL, socket_of(connection), NULL);
        free(*state);
    } else if ((*state = malloc(sizeof(client)))) {
        *(client *)*state = (client){.connection = connection};
        struct epoll_event hang_up = {.events = EPOLLRDHUP | EPOLLONESHOT, .data.ptr = *state};
        epoll_ctl(events, EPOLL_CTL_ADD, socket_of(connection), &hang_up);
    }
}

// The daemon does not look at a suspended connection, and misses a hang-up that comes along with a part of a request.
static void on_hang_up(client *c) {
    c->has_left = true;
    MHD_set_connection_option(c->connection, MHD_CONNECTION_OPTION_TIMEOUT, (unsigned)SECONDS_AFTER_HANG_UP);
    if (c->exchange && c->exchange->shown.has_body) {
        c->exchange->shown.has_left = true;
        announce(c->exchange);
    }
}

static void suspend(exchange *e) {
    e->is_suspended = true;
    MHD_suspend_connection(e->connection);
}

static void resume(exchange *e) {
    if (e->is_suspended) {
        e->is_suspended = false;
        MHD_resume_connection(e->connection);
    }
}

static void free_if_done(exchange *e) {
    if (e->is_finished && e->shown.is_closed) {
        LIST_REMOVE(e, link);
        if (e->response)
            MHD_destroy_response(e->response);
        free(e->input.bytes);
        free(e->output.bytes);
        free(e);
    }
}

static enum MHD_Result take_upload(exchange *e, const char *bytes, size_t size) {
    size_t limit = e->server->most_body_bytes;
    e->shown.body_size += size;
    if (e->shown.body_size > limit)
        return e->shown.body_size / DISCARDED_LIMITS > limit ? MHD_NO : MHD_YES;
    return append(&e->input, bytes, size) ? MHD_YES : MHD_NO;
}

// The daemon calls this after the headers, for each piece of the body, and after the body. It repeats a call in which
// the connection was suspended.
static enum MHD_Result on_request(void *owner, struct MHD_Connection *connection, const char *path, const char *method,
                                  const char *version, const char *upload, size_t *upload_size, void **state) {
    (void)version;
    exchange *e = *state;
    client *c = client_of(connection);
    if (!e) {
        if (!c || !(*state = e = malloc(sizeof *e)))
            return MHD_NO;
        c->exchange = e;
        *e = (exchange){.shown = {.method = method, .path = path}, .server = owner, .connection = connection};
        LIST_INSERT_HEAD(&e->server->exchanges, e, link);
    } else if (e->is_cut) {
        return MHD_NO;
    } else if (*upload_size > 0) {
        size_t size = *upload_size;
        *upload_size = 0;
        return take_upload(e, upload, size);
    } else if (e->response) {
        return MHD_queue_response(connection, e->status, e->response);
    } else if (!e->is_reading) {
        e->is_reading = true;
        return MHD_YES;
    } else {
        e->shown.body = e->input.bytes;
        e->shown.has_body = true;
        e->shown.has_left = c->has_left;
    }
    announce(e);
    suspend(e);
    return MHD_YES;
}

static ssize_t on_writable(void *owner, uint64_t position, char *to, size_t room) {
    (void)position;
    exchange *e = owner;
    size_t size = e->output.size - e->sent < room ? e->output.size - e->sent : room;
    if (e->is_cut)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    if (size == 0 && e->is_finished)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (size == 0) {
        e->output.size = e->sent = 0;
        suspend(e);
        return 0;
    }
    memcpy(to, e->output.bytes + e->sent, size);
    e->sent += size;
    return (ssize_t)size;
}

static void on_closed(void *owner, struct MHD_Connection *connection, void **state,
                      enum MHD_RequestTerminationCode reason) {
    (void)owner, (void)reason;
    exchange *e = *state;
    if (e) {
        client_of(connection)->exchange = NULL;
        e->shown.is_closed = true;
        announce(e);
        free_if_done(e);
    }
}

static int listen_on(const char *address, int *port) {
    char service[NI_MAXSERV];
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM}, *found;
    snprintf(service, sizeof service, "%d", *port);
    if (getaddrinfo(address, service, &hints, &found) != 0) {
        errno = EADDRNOTAVAIL;
        return -1;
    }
    int listener = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool is_listening =
        listener >= 0 && setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(listener, found->ai_addr, found->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0 &&
        getsockname(listener, found->ai_addr, &found->ai_addrlen) == 0 &&
        getnameinfo(found->ai_addr, found->ai_addrlen, NULL, 0, service, sizeof service, NI_NUMERICSERV) == 0;
    freeaddrinfo(found);
    if (!is_listening && listener >= 0)
        close(listener);
    *port = (int)strtol(service, NULL, 10);
    return is_listening ? listener : -1;
}

rille_server *rille_server_open(const char *address, int *port, size_t most_body_bytes, unsigned idle_seconds) {
    rille_server *server = calloc(1, sizeof *server);
    if (!server)
        return NULL;
    TAILQ_INIT(&server->news);
    server->most_body_bytes = most_body_bytes;
    server->events = epoll_create1(EPOLL_CLOEXEC);
    int listener = server->events < 0 ? -1 : listen_on(address, port);
    unsigned most_connections = (unsigned)getdtablesize() / 2; // further ones wait; files and programs need some too
    if (listener >= 0)
        server->daemon =
            MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, on_request, server,
                             MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_COMPLETED, on_closed, server,
                             MHD_OPTION_NOTIFY_CONNECTION, on_connection, server, MHD_OPTION_CONNECTION_LIMIT,
                             most_connections, MHD_OPTION_CONNECTION_TIMEOUT, idle_seconds, MHD_OPTION_END);
    if (server->daemon) {
        int descriptor = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
        if (epoll_ctl(server->events, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){.events = EPOLLIN}) == 0)
            return server;
    }
    int cause = errno;
    rille_server_close(server);
    errno = cause;
    return NULL;
}

void rille_server_close(rille_server *server) {
    for (exchange *e = LIST_FIRST(&server->exchanges), *next; e; e = next) {
        next = LIST_NEXT(e, link);
        rille_server_finish(&e->shown, false);
    }
    if (server->daemon)
        MHD_stop_daemon(server->daemon); // which closes every exchange
    if (server->events >= 0)
        close(server->events);
    free(server);
}

int rille_server_descriptor(const rille_server *server) {
    return server->events;
}

int rille_server_drive(rille_server *server) {
    struct epoll_event ready[EVENTS_PER_DRIVE];
    int count = epoll_wait(server->events, ready, EVENTS_PER_DRIVE, 0);
    for (int i = 0; i < count; i++)
        if (ready[i].data.ptr)
            on_hang_up(ready[i].data.ptr);
    MHD_run(server->daemon);
    MHD_UNSIGNED_LONG_LONG milliseconds;
    if (MHD_get_timeout(server->daemon, &milliseconds) != MHD_YES)
        return -1;
    return milliseconds < LONGEST_SLEEP_MS ? (int)milliseconds : LONGEST_SLEEP_MS;
}

static void forget_news(exchange *e) {
    if (e->has_news)
        TAILQ_REMOVE(&e->server->news, e, news_link);
    e->has_news = false;
}

rille_exchange *rille_server_next(rille_server *server) {
    exchange *e = TAILQ_FIRST(&server->news);
    if (e)
        forget_news(e);
    return (rille_exchange *)e;
}

const char *rille_server_header(rille_exchange *shown, const char *name) {
    exchange *e = (exchange *)shown;
    return shown->is_closed ? NULL : MHD_lookup_connection_value(e->connection, MHD_HEADER_KIND, name);
}

int rille_server_copy_socket(rille_exchange *shown) {
    return shown->is_closed ? -1 : fcntl(socket_of(((exchange *)shown)->connection), F_DUPFD_CLOEXEC, 0);
}

void rille_server_read_body(rille_exchange *shown) {
    resume((exchange *)shown);
}

void rille_server_respond(rille_exchange *shown, unsigned status, const char **headers, int64_t size) {
    exchange *e = (exchange *)shown;
    e->status = status;
    e->response = MHD_create_response_from_callback(size < 0 ? MHD_SIZE_UNKNOWN : (uint64_t)size, BLOCK_BYTES,
                                                    on_writable, e, NULL);
    e->is_cut |= !e->response;
    for (; e->response && *headers; headers += 2)
        MHD_add_response_header(e->response, headers[0], headers[1]);
    resume(e);
}

void rille_server_write(rille_exchange *shown, const char *bytes, size_t size) {
    exchange *e = (exchange *)shown;
    e->is_cut |= !append(&e->output, bytes, size);
    resume(e);
}

void rille_server_finish(rille_exchange *shown, bool is_whole) {
    exchange *e = (exchange *)shown;
    forget_news(e);
    e->is_finished = true;
    e->is_cut |= !is_whole;
    resume(e);
    free_if_done(e);
}
