// What one host owns. The library keeps no state outside it.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <uv.h>

#include "ffi/runtime.h"
#include "host/tensor/allocator.h"

struct rille_host {
    struct lua_State *lua;
    uv_loop_t loop;
    uv_async_t wake;
    atomic_int interrupts;
    allocator memory[RILLE_DEVICES];
    host_gpu gpu;
    struct shared_loop *shared_loop; // NULL unless it is attached
    bool is_busy;                    // inside one of the application's calls
    char error[4096];
};

// Leaves a message for rille_host_error and returns the failure status, -1.
int host_fail(rille_host *host, const char *format, ...) __attribute__((format(printf, 2, 3)));
