// Storages with their counts of references, from the host's own heaps or from a pool that graphs share.
#pragma once

#include "ffi/tensor.h"
#include "host/tensor/heap.h"

// Small storages live apart, so that a few that last cannot cut up the room of the large ones.
typedef struct allocator {
    rille_memory bytes;
    heap small, large;
    size_t pool_segment_bytes;
    bool is_uncached; // each storage outside a pool is an allocation of its own
} allocator;

void allocator_init(allocator *memory);
void allocator_init_on_gpu(allocator *memory, const host_gpu *own);
// Gives what is not in use back to the system.
void allocator_trim(allocator *memory);

rille_pool *pool_retain(rille_pool *pool);
bool pool_holds(const rille_pool *pool, const rille_storage *storage);
