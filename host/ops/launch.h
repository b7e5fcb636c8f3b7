#pragma once

#include "ffi/kernels.h"

// Calls that share a launcher share its workspace, which only grows.
typedef struct {
    rille_context context; // first, so that a context is its launcher
    rille_host *host;
    rille_storage *scratch;
    size_t scratch_bytes;
} launcher;

// Checks what depends on the contents of tensors, and runs the body.
int launch(launcher *with, rille_host *host, const rille_call *call, int threads);
