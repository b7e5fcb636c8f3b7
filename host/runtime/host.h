// What one host owns. The library keeps no state outside it.
// Every other folder of host/ stands on this one, and host/embed stands on them all.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <uv.h>

#include "ffi/runtime.h"
#include "kernels/gpu.h"

// All zeros until host/tensor/gpu.c opens it.
typedef struct {
    const gpu_backend *backend;
    gpu *device;
    gpu_facts facts;
    int64_t marks;
    atomic_llong marks_reached;
    bool times_kernels;
    atomic_bool is_spoiled; // after the reason is written
    char spoiled_by[640];
} host_gpu;

struct rille_host {
    struct lua_State *lua;
    uv_loop_t loop;
    uv_async_t wake;
    atomic_int interrupts;
    struct allocator *memory; // one for each device
    host_gpu gpu;
    uv_handle_t *watcher; // of this loop, on the application's; NULL unless the host is attached
    bool is_busy;         // inside one of the application's calls
    char error[4096];
};

// Leaves a message for rille_host_error and returns the failure status, -1.
int host_fail(rille_host *host, const char *format, ...) __attribute__((format(printf, 2, 3)));
