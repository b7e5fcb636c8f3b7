// Storages with their counts of references, from the host's own heaps or from a pool that graphs share.
#pragma once

#include "ffi/tensor.h"
#include "host/tensor/heap.h"

// Small storages live apart, so that a few that last cannot cut up the room of the large ones.
typedef struct {
    rille_memory bytes;
    heap small, large;
} allocator;

void allocator_init(allocator *memory);
// Gives what is not in use back to the system.
void allocator_trim(allocator *memory);

rille_pool *pool_retain(rille_pool *pool);
bool pool_holds(const rille_pool *pool, const rille_storage *storage);
