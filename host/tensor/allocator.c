#include "host/tensor/allocator.h"

#include <math.h>
#include <stdlib.h>

#include "host/runtime/host.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum { RED_ZONE = 64 };
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)0)
enum { RED_ZONE = 0 };
#endif

// Pages that are never touched cost nothing, and a larger segment has fewer seams.
enum { LARGE_FROM = 128 << 10, SMALL_SEGMENT = 2 << 20, POOL_SEGMENT = 256 << 20, LARGE_SEGMENT = 1 << 30 };

struct rille_pool {
    heap spans;
    int references; // one for Lua's handle, and one for each graph and each live storage
};

typedef struct {
    rille_storage storage; // first, so that a storage is its block
    span *place;
    allocator *memory;
    heap *source;
    rille_pool *pool;
    int references;
} block;

void allocator_init(allocator *memory) {
    *memory = (allocator){.small.segment_bytes = SMALL_SEGMENT, .large.segment_bytes = LARGE_SEGMENT};
}

// ASan would otherwise hold the marks against whatever is mapped there next.
static void trim(heap *h) {
#ifdef __SANITIZE_ADDRESS__
    for (int size_class = 0; size_class < SIZE_CLASSES; size_class++) {
        for (span *s = LIST_FIRST(&h->free[size_class]); s; s = LIST_NEXT(s, by_class)) {
            if (!s->before && !s->after)
                ASAN_UNPOISON_MEMORY_REGION(s->data, s->bytes);
        }
    }
#endif
    heap_trim(h);
}

void allocator_trim(allocator *memory) {
    trim(&memory->small);
    trim(&memory->large);
}

static span *take(allocator *memory, heap *source, size_t bytes) {
    span *place = heap_take(source, bytes);
    if (place)
        return place;
    if (source == &memory->large)
        trim(source); // its free segments have proved too small
    return heap_grow(source, bytes) ? heap_take(source, bytes) : NULL;
}

static void count(allocator *memory, double added) {
    memory->bytes.live += added;
    memory->bytes.peak = fmax(memory->bytes.peak, memory->bytes.live);
    memory->bytes.cached = fmax(0, (double)(memory->small.reserved + memory->large.reserved) - memory->bytes.live);
}

rille_storage *rille_storage_create(rille_host *host, int64_t bytes, rille_pool *pool) {
    allocator *memory = &host->memory;
    heap *source = pool ? &pool->spans : bytes < LARGE_FROM ? &memory->small : &memory->large;
    block *b = malloc(sizeof *b);
    span *place = b ? take(memory, source, (size_t)bytes + RED_ZONE) : NULL;
    if (!place) {
        free(b);
        return NULL;
    }
    *b = (block){{place->data, 0}, place, memory, source, pool ? pool_retain(pool) : NULL, 1};
    memory->bytes.allocations++;
    count(memory, (double)(place->bytes - RED_ZONE));
    // A replay uses a pool's memory after its storages are gone, so that is never marked.
    if (!pool) {
        ASAN_POISON_MEMORY_REGION(place->data, place->bytes);
        ASAN_UNPOISON_MEMORY_REGION(place->data, (size_t)bytes);
    }
    return &b->storage;
}

rille_storage *rille_storage_retain(rille_storage *storage) {
    ((block *)storage)->references++;
    return storage;
}

void rille_storage_release(rille_storage *storage) {
    block *b = (block *)storage;
    if (!b || --b->references > 0)
        return;
    if (!b->pool)
        ASAN_POISON_MEMORY_REGION(b->place->data, b->place->bytes);
    count(b->memory, -(double)(b->place->bytes - RED_ZONE));
    heap_give_back(b->source, b->place);
    rille_pool_release(b->pool);
    free(b);
}

const rille_memory *rille_host_memory(rille_host *host) {
    return &host->memory.bytes;
}

rille_pool *rille_pool_create(void) {
    rille_pool *pool = malloc(sizeof *pool);
    if (pool)
        *pool = (rille_pool){.spans.segment_bytes = POOL_SEGMENT, .references = 1};
    return pool;
}

rille_pool *pool_retain(rille_pool *pool) {
    pool->references++;
    return pool;
}

void rille_pool_release(rille_pool *pool) {
    if (pool && --pool->references == 0) {
        heap_trim(&pool->spans);
        free(pool);
    }
}

bool pool_holds(const rille_pool *pool, const rille_storage *storage) {
    return ((const block *)storage)->pool == pool;
}
