// A caching allocator: fresh pages cost more than most kernels, so freed blocks wait for the next request.
#pragma once

#include <sys/queue.h>

#include "ffi/tensor.h"

// Eight sizes for each power of two, from 64 bytes to 2^48.
enum { SIZE_CLASSES = 8 * 42 + 1 };

typedef struct {
    rille_memory bytes;
    LIST_HEAD(, block) by_class[SIZE_CLASSES];
    TAILQ_HEAD(, block) by_age;
} allocator;

void allocator_init(allocator *pool);
// Gives cached blocks back to the system, oldest first, until no more than `bytes` remain.
void allocator_trim(allocator *pool, double bytes);
