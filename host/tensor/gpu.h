// The host's side of a GPU back end.
#pragma once

#include <stdatomic.h>

#include "ffi/gpu.h"
#include "kernels/gpu.h"

// All zeros until it is opened.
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

// Turns a back end's message into a status.
int gpu_status(rille_host *host, const char *failure);
// Waits for the work under way, and with it for every wake-up. A failure has nobody left to hear of it.
void gpu_finish(host_gpu *own);
// After every storage has gone back.
void gpu_close(host_gpu *own);
