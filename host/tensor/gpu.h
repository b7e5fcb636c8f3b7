// The host's side of a GPU back end.
#pragma once

#include "ffi/gpu.h"
#include "host/runtime/host.h"

// Turns a back end's message into a status.
int gpu_status(rille_host *host, const char *failure);
// Waits for the work under way, and with it for every wake-up. A failure has nobody left to hear of it.
void gpu_finish(host_gpu *own);
// After every storage has gone back.
void gpu_close(host_gpu *own);
