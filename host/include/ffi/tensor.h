#pragma once

#include <stdint.h>

#include "ffi/runtime.h"

// Bytes that tensors share. Each Lua handle owns one reference.
typedef struct {
    void *data;
    // Raised by every write, so that packed copies and saved tensors can tell that they are stale.
    double version;
} rille_storage;

// The contents are undefined. Returns NULL when memory runs out.
rille_storage *rille_storage_create(rille_host *host, int64_t bytes);
// Returns its argument.
rille_storage *rille_storage_retain(rille_storage *storage);
void rille_storage_release(rille_storage *storage);

// In bytes, as doubles because Lua reads those unboxed.
typedef struct {
    double live, cached, peak;
} rille_memory;

// Valid and current for as long as the host lives.
const rille_memory *rille_host_memory(rille_host *host);
