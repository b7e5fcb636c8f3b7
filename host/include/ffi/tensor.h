#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ffi/runtime.h"

typedef enum { RILLE_CPU, RILLE_GPU, RILLE_DEVICES } rille_device;

// Bytes that tensors share. Each Lua handle owns one reference.
typedef struct rille_storage {
    void *data;
    struct rille_storage *whole; // that this is a part of, or NULL
    // Raised by every write, so that saved tensors and master weights can tell that they are stale.
    double version;
    bool is_void; // it stands in for elements that are elsewhere, so kernels refuse it
} rille_storage;

// Memory for the temporaries of graphs: what is freed in it serves nobody else. NULL when memory runs out.
typedef struct rille_pool rille_pool;
rille_pool *rille_pool_create(void);
void rille_pool_release(rille_pool *pool);

// The contents are undefined, and `pool` may be NULL. Returns NULL when memory runs out.
rille_storage *rille_storage_create(rille_host *host, rille_device device, int64_t bytes, rille_pool *pool);
// For memory that lasts long, and is then replaced by more: on a GPU it is in no segment, where it would leave a hole.
rille_storage *rille_storage_create_alone(rille_host *host, rille_device device, int64_t bytes);
// The application's memory on the CPU. `release`, unless NULL, gets `owner` after the last reference has gone.
rille_storage *rille_storage_lend(void *data, void (*release)(void *), void *owner);
// The bytes of another storage from an offset on, with a version of their own. NULL when memory runs out.
rille_storage *rille_storage_part(rille_storage *whole, int64_t offset);
// Returns its argument.
rille_storage *rille_storage_retain(rille_storage *storage);
void rille_storage_release(rille_storage *storage);

// Doubles, because Lua reads those unboxed.
typedef struct {
    double live, cached, peak; // bytes
    double allocations;        // storages made so far
} rille_memory;

// Valid and current for as long as the host lives.
const rille_memory *rille_host_memory(rille_host *host, rille_device device);
