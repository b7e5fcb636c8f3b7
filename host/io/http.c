#include <curl/curl.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <unistd.h>

#include "ffi/http.h"
#include "host/runtime/host.h"

enum { HEADERS_LIMIT = 256 << 10, CONNECT_SECONDS = 10, EVENTS_PER_DRIVE = 64, LONGEST_SLEEP_MS = 60000 };

typedef struct {
    char *bytes;
    size_t size, capacity;
} buffer;

struct rille_http_transfer {
    LIST_ENTRY(rille_http_transfer) link;
    rille_http_client *client;
    CURL *easy;
    struct curl_slist *sent_headers;
    buffer headers, body;
    bool finished;
    CURLcode result;
    char failure[CURL_ERROR_SIZE];
};

struct rille_http_client {
    LIST_HEAD(, rille_http_transfer) transfers;
    CURLM *multi;
    int sockets; // an epoll descriptor
};

static int watch_socket(CURL *easy, curl_socket_t socket, int what, void *client, void *unused) {
    (void)easy, (void)unused;
    int sockets = ((rille_http_client *)client)->sockets;
    epoll_ctl(sockets, EPOLL_CTL_DEL, socket, NULL);
    if (what != CURL_POLL_REMOVE) {
        uint32_t events = (what & CURL_POLL_IN ? EPOLLIN : 0) | (what & CURL_POLL_OUT ? EPOLLOUT : 0);
        // Should this fail, the transfer stalls and times out.
        epoll_ctl(sockets, EPOLL_CTL_ADD, socket, &(struct epoll_event){.events = events, .data.fd = socket});
    }
    return 0;
}

int rille_http_client_create(rille_host *host, rille_http_client **result) {
    rille_http_client *client = calloc(1, sizeof *client);
    if (!client || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        free(client);
        return host_fail(host, "cannot start libcurl");
    }
    client->multi = curl_multi_init();
    client->sockets = epoll_create1(EPOLL_CLOEXEC);
    if (!client->multi || client->sockets < 0) {
        host_fail(host, "cannot start libcurl: %s", strerror(errno));
        rille_http_client_free(client);
        return -1;
    }
    curl_multi_setopt(client->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(client->multi, CURLMOPT_SOCKETDATA, client);
    // Further requests queue. Programs may take half of the descriptors, and a checkpoint needs some too.
    curl_multi_setopt(client->multi, CURLMOPT_MAX_TOTAL_CONNECTIONS, (long)getdtablesize() / 4);
    *result = client;
    return 0;
}

void rille_http_client_free(rille_http_client *client) {
    for (rille_http_transfer *transfer = LIST_FIRST(&client->transfers), *next; transfer; transfer = next) {
        next = LIST_NEXT(transfer, link);
        rille_http_free(transfer);
    }
    curl_multi_cleanup(client->multi);
    if (client->sockets >= 0)
        close(client->sockets);
    free(client);
    curl_global_cleanup();
}

int rille_http_client_descriptor(const rille_http_client *client) {
    return client->sockets;
}

int rille_http_client_drive(rille_http_client *client) {
    struct epoll_event ready[EVENTS_PER_DRIVE];
    int count = epoll_wait(client->sockets, ready, EVENTS_PER_DRIVE, 0), running, queued;
    for (int i = 0; i < count; i++)
        curl_multi_socket_action(client->multi, ready[i].data.fd, 0, &running);
    curl_multi_socket_action(client->multi, CURL_SOCKET_TIMEOUT, 0, &running);

    for (CURLMsg *message; (message = curl_multi_info_read(client->multi, &queued));) {
        char *owner = NULL;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
        rille_http_transfer *transfer = (rille_http_transfer *)owner;
        transfer->finished = true;
        transfer->result = message->data.result;
    }
    long milliseconds = -1;
    curl_multi_timeout(client->multi, &milliseconds);
    return milliseconds < LONGEST_SLEEP_MS ? (int)milliseconds : LONGEST_SLEEP_MS;
}

// libcurl's write callback: anything but `count` fails the transfer.
static size_t append(char *bytes, size_t one, size_t count, void *to) {
    (void)one;
    buffer *b = to;
    if (b->size + count >= b->capacity) {
        size_t capacity = 2 * (b->size + count) + 1;
        char *grown = realloc(b->bytes, capacity);
        if (!grown)
            return 0;
        b->bytes = grown;
        b->capacity = capacity;
    }
    memcpy(b->bytes + b->size, bytes, count);
    b->size += count;
    return count;
}

static size_t append_header(char *line, size_t one, size_t count, void *to) {
    return ((buffer *)to)->size + count > HEADERS_LIMIT ? 0 : append(line, one, count, to);
}

static bool set_headers(rille_http_transfer *transfer, const char *lines) {
    for (const char *end; (end = strchr(lines, '\n')); lines = end + 1) {
        char *line = strndup(lines, (size_t)(end - lines));
        struct curl_slist *list = line ? curl_slist_append(transfer->sent_headers, line) : NULL;
        free(line);
        if (!list)
            return false;
        transfer->sent_headers = list;
    }
    return curl_easy_setopt(transfer->easy, CURLOPT_HTTPHEADER, transfer->sent_headers) == CURLE_OK;
}

static bool set_message(CURL *easy, const rille_http_request *request) {
    if (strcmp(request->method, "HEAD") == 0)
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    if (request->body) {
        curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request->body_size);
        if (curl_easy_setopt(easy, CURLOPT_COPYPOSTFIELDS, request->body) != CURLE_OK)
            return false;
    }
    return curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method) == CURLE_OK &&
           curl_easy_setopt(easy, CURLOPT_URL, request->url) == CURLE_OK;
}

static void set_connection(CURL *easy, const rille_http_request *request) {
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
#if LIBCURL_VERSION_NUM >= 0x075700
    // Otherwise abandoning a transfer waits for its name look-up.
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
#endif
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, request->timeout_ms);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, request->stall_seconds > 0 ? 1L : 0L);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, request->stall_seconds);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_PROXY, request->proxy);
    if (request->ca_file) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, request->ca_file);
        curl_easy_setopt(easy, CURLOPT_PROXY_CAINFO, request->ca_file);
    }
    if (request->ca_folder) {
        curl_easy_setopt(easy, CURLOPT_CAPATH, request->ca_folder);
        curl_easy_setopt(easy, CURLOPT_PROXY_CAPATH, request->ca_folder);
    }
}

int rille_http_start(rille_host *host, rille_http_transfer **result, rille_http_client *client,
                     const rille_http_request *request) {
    rille_http_transfer *transfer = calloc(1, sizeof *transfer);
    CURL *easy = transfer ? curl_easy_init() : NULL;
    if (!easy) {
        free(transfer);
        return host_fail(host, "cannot start a request: out of memory");
    }
    transfer->client = client;
    transfer->easy = easy;
    LIST_INSERT_HEAD(&client->transfers, transfer, link);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, transfer);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, transfer->failure);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, append_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, &transfer->headers);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, append);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, &transfer->body);
    set_connection(easy, request);
    if (!set_message(easy, request) || !set_headers(transfer, request->headers) ||
        curl_multi_add_handle(client->multi, easy) != CURLM_OK) {
        rille_http_free(transfer);
        return host_fail(host, "cannot start a request: out of memory");
    }
    *result = transfer;
    return 0;
}

bool rille_http_has_news(const rille_http_transfer *transfer) {
    return transfer->finished || transfer->body.size > 0;
}

static rille_http_state state_of(const rille_http_transfer *transfer) {
    long sent = 0, proxy_status = 0;
    curl_easy_getinfo(transfer->easy, CURLINFO_HTTP_CONNECTCODE, &proxy_status);
    curl_easy_getinfo(transfer->easy, CURLINFO_REQUEST_SIZE, &sent);
    switch (transfer->result) {
    case CURLE_OK:
        return transfer->finished ? RILLE_HTTP_DONE : RILLE_HTTP_RUNNING;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_WRITE_ERROR:
        return RILLE_HTTP_REFUSED;
    default:
        return sent > 0 && proxy_status < 300 ? RILLE_HTTP_BROKEN : RILLE_HTTP_UNREACHABLE;
    }
}

void rille_http_take(rille_http_reply *reply, rille_http_transfer *transfer) {
    long status = 0;
    char *redirect = NULL;
    curl_easy_getinfo(transfer->easy, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(transfer->easy, CURLINFO_REDIRECT_URL, &redirect);
    *reply = (rille_http_reply){
        .state = state_of(transfer),
        .status = (int)status,
        .headers = transfer->headers.size ? transfer->headers.bytes : "",
        .headers_size = transfer->headers.size,
        .body = transfer->body.size ? transfer->body.bytes : "",
        .body_size = transfer->body.size,
        .redirect = redirect,
    };
    if (transfer->result == CURLE_WRITE_ERROR)
        reply->failure = "the reply's headers exceed the limit of 256 KiB, or memory ran out";
    else if (transfer->result != CURLE_OK)
        reply->failure = transfer->failure[0] ? transfer->failure : curl_easy_strerror(transfer->result);
    transfer->body.size = 0;
}

void rille_http_free(rille_http_transfer *transfer) {
    LIST_REMOVE(transfer, link);
    curl_multi_remove_handle(transfer->client->multi, transfer->easy);
    curl_easy_cleanup(transfer->easy);
    curl_slist_free_all(transfer->sent_headers);
    free(transfer->headers.bytes);
    free(transfer->body.bytes);
    free(transfer);
}

double rille_http_date(const char *text) {
    return (double)curl_getdate(text, NULL);
}
