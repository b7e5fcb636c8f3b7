#include "host/embed/shared_loop.h"

#include <stdlib.h>

#include "host/embed/entry.h"
#include "host/runtime/host.h"

typedef struct {
    rille_host *host;
    uv_poll_t events;
    uv_timer_t alarm;
    int closed_handles;
} shared_loop;

static void on_alarm(uv_timer_t *alarm) {
    shared_loop *shared = alarm->data;
    rille_host *host = shared->host;
    int is_ready = 0;
    host->watcher = NULL; // or each turn would request the next
    embed_enter(host, "take_turn", "p", &is_ready);
    host->watcher = (uv_handle_t *)&shared->events;

    bool is_alive = uv_loop_alive(&host->loop);
    int milliseconds = is_alive ? uv_backend_timeout(&host->loop) : -1;
    uv_timer_stop(alarm);
    if (is_alive)
        uv_ref(host->watcher);
    else
        uv_unref(host->watcher);
    // A timer with no delay would starve the loop's other handles, in libuv before 1.45.
    if (is_ready || milliseconds == 0 || rille_interrupt_pending(host)) {
        embed_request_turn(host);
    } else if (milliseconds > 0) {
        uv_update_time(alarm->loop);
        uv_timer_start(alarm, on_alarm, (uint64_t)milliseconds, 0);
    }
}

static void on_events(uv_poll_t *events, int status, int which) {
    (void)status;
    (void)which;
    on_alarm(&((shared_loop *)events->data)->alarm);
}

static void on_closed(uv_handle_t *handle) {
    shared_loop *shared = handle->data;
    if (++shared->closed_handles == 2)
        free(shared);
}

void shared_loop_close(rille_host *host) {
    if (host->watcher) {
        shared_loop *shared = host->watcher->data;
        host->watcher = NULL;
        uv_close((uv_handle_t *)&shared->events, on_closed);
        uv_close((uv_handle_t *)&shared->alarm, on_closed);
    }
}

int rille_host_attach(rille_host *host, uv_loop_t *loop) {
    if (embed_refuses(host))
        return RILLE_USAGE;
    shared_loop_close(host);
    if (!loop)
        return RILLE_OK;
    shared_loop *shared = calloc(1, sizeof *shared);
    int failure = shared ? uv_poll_init(loop, &shared->events, uv_backend_fd(&host->loop)) : UV_ENOMEM;
    if (!shared || failure) {
        free(shared);
        host_fail(host, "attach: %s", uv_strerror(failure));
        return RILLE_FAILED;
    }
    uv_timer_init(loop, &shared->alarm);
    shared->events.data = shared->alarm.data = shared;
    shared->host = host;
    host->watcher = (uv_handle_t *)&shared->events;
    uv_poll_start(&shared->events, UV_READABLE, on_events);
    uv_timer_start(&shared->alarm, on_alarm, 0, 0);
    return RILLE_OK;
}
