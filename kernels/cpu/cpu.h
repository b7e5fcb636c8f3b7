// The CPU kernels. Every file here is compiled once per ISA, with RILLE_ISA naming a header in isa/.
// No forward kernel's order of summation depends on the number of rows or threads.
#pragma once

#include <omp.h>

#include "kernels/cpu/vector.h"
#include "kernels/table.h"

#define CPU_BODY(name) KERNEL_BODY(RILLE_ISA, name)

// Waking the team costs about as much as this many element operations.
enum { PARALLEL_WORK = 1 << 14 };

// All threads or one: a team that changed its size would have to start threads anew.
static inline int team_size(const rille_context *context, int64_t work) {
    return work < PARALLEL_WORK ? 1 : context->threads;
}

// Hands out the parts of a workspace. Going through them once with no base adds up the size to ask for.
typedef struct {
    char *base;
    size_t used;
} arena;

static inline void *arena_take(arena *from, int64_t bytes) {
    void *part = from->base ? from->base + from->used : NULL;
    from->used += (size_t)round_up(bytes, 64);
    return part;
}
