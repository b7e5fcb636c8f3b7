#include "host/embed/shared_loop.h"

#include <stdlib.h>

#include "host/embed/entry.h"
#include "host/runtime/host.h"

struct shared_loop {
    rille_host *host;
    uv_poll_t events;
    uv_timer_t alarm;
    bool is_working;
    int closed_handles;
};

// Waking the host's loop makes its descriptor readable.
void shared_loop_wake(shared_loop *shared) {
    if (shared && !shared->is_working) {
        uv_ref((uv_handle_t *)&shared->events);
        rille_host_wake(shared->host);
    }
}

static void on_alarm(uv_timer_t *alarm) {
    shared_loop *shared = alarm->data;
    rille_host *host = shared->host;
    int is_ready = 0;
    shared->is_working = true;
    embed_enter(host, "take_turn", "p", &is_ready);
    shared->is_working = false;

    bool is_alive = uv_loop_alive(&host->loop);
    int milliseconds = is_alive ? uv_backend_timeout(&host->loop) : -1;
    uv_timer_stop(alarm);
    (is_alive ? uv_ref : uv_unref)((uv_handle_t *)&shared->events);
    // A timer with no delay would starve the loop's other handles, in libuv before 1.45.
    if (is_ready || milliseconds == 0 || rille_interrupt_pending(host)) {
        shared_loop_wake(shared);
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

void shared_loop_close(shared_loop *shared) {
    if (shared) {
        uv_close((uv_handle_t *)&shared->events, on_closed);
        uv_close((uv_handle_t *)&shared->alarm, on_closed);
    }
}

int rille_host_attach(rille_host *host, uv_loop_t *loop) {
    if (embed_refuses(host))
        return RILLE_USAGE;
    shared_loop_close(host->shared_loop);
    host->shared_loop = NULL;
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
    host->shared_loop = shared;
    uv_poll_start(&shared->events, UV_READABLE, on_events);
    uv_timer_start(&shared->alarm, on_alarm, 0, 0);
    return RILLE_OK;
}
