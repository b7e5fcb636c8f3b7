#include "host/runtime/host.h"

#include <stdarg.h>
#include <stdio.h>

const char *rille_version(void) {
    return RILLE_VERSION;
}

int host_fail(rille_host *host, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(host->error, sizeof host->error, format, values);
    va_end(values);
    return -1;
}

const char *rille_host_error(const rille_host *host) {
    return host ? host->error : "the host is NULL; check what rille_host_create has returned";
}

int rille_host_interrupt(rille_host *host) {
    if (!host)
        return -1;
    int pending = atomic_fetch_add(&host->interrupts, 1) + 1;
    uv_async_send(&host->wake);
    return pending;
}

void rille_host_wake(void *host) {
    uv_async_send(&((rille_host *)host)->wake);
}

int rille_interrupt_pending(rille_host *host) {
    return atomic_load(&host->interrupts);
}

void rille_interrupt_clear(rille_host *host) {
    atomic_store(&host->interrupts, 0);
}
