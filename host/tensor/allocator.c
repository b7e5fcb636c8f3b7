#include "host/tensor/allocator.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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
    heap spans[RILLE_DEVICES];
    int references; // one for Lua's handle, and one for each graph and each live storage
};

typedef struct {
    rille_storage storage; // first, so that a storage is its block
    span *place;
    allocator *memory;
    heap *source;
    rille_pool *pool;
    int references;
    bool is_alone;           // it has a segment to itself, which goes back to the system with it
    void (*release)(void *); // of a lent storage, which has no place
    void *owner;
} block;

void allocator_init(allocator *memory) {
    *memory = (allocator){
        .small.segment_bytes = SMALL_SEGMENT, .large.segment_bytes = LARGE_SEGMENT, .pool_segment_bytes = POOL_SEGMENT};
}

// A GPU's memory costs whether it is touched or not, so its segments are a share of what there is.
void allocator_init_on_gpu(allocator *memory, const host_gpu *own) {
    const char *caching = getenv("RILLE_CUDA_CACHE");
    size_t share = (own->facts.bytes / 128 / SMALL_SEGMENT + 1) * SMALL_SEGMENT;
    *memory = (allocator){.small = {.gpu = own, .segment_bytes = SMALL_SEGMENT},
                          .large = {.gpu = own, .segment_bytes = share, .largest_segment_bytes = 8 * share},
                          .pool_segment_bytes = share / 8,
                          .is_uncached = caching && strcmp(caching, "off") == 0};
}

// A replay uses a pool's memory after its storages are gone, and a GPU its own, so neither is ever marked.
static bool is_marked(const block *b) {
    return !b->pool && !b->source->gpu;
}

static size_t red_zone(const block *b) {
    return b->source->gpu ? 0 : RED_ZONE;
}

// ASan would otherwise hold the marks against whatever is mapped there next.
static void trim(heap *h) {
#ifdef __SANITIZE_ADDRESS__
    for (int size_class = 0; size_class < SIZE_CLASSES; size_class++) {
        for (span *s = LIST_FIRST(&h->free[size_class]); s; s = LIST_NEXT(s, by_class)) {
            if (!s->before && !s->after && !h->gpu)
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

static span *take_alone(const block *b, size_t bytes) {
    span *place = heap_take_alone(b->source, bytes);
    if (place)
        return place;
    allocator_trim(b->memory);
    return heap_take_alone(b->source, bytes);
}

static span *take(const block *b, size_t bytes) {
    if (b->is_alone)
        return take_alone(b, bytes > 0 ? bytes : 1);
    span *place = heap_take(b->source, bytes);
    if (place)
        return place;
    // The free segments have proved too small. Returning a GPU's waits for all its work, so that is the last resort.
    if (b->source == &b->memory->large && !b->source->gpu)
        trim(b->source);
    if (!heap_grow(b->source, bytes)) {
        allocator_trim(b->memory);
        if (!heap_grow(b->source, bytes))
            return NULL;
    }
    return heap_take(b->source, bytes);
}

static void count(allocator *memory, double added) {
    memory->bytes.live += added;
    memory->bytes.peak = fmax(memory->bytes.peak, memory->bytes.live);
    memory->bytes.cached = fmax(0, (double)(memory->small.reserved + memory->large.reserved) - memory->bytes.live);
}

static rille_storage *create(rille_host *host, rille_device device, int64_t bytes, rille_pool *pool, bool is_alone) {
    allocator *memory = &host->memory[device];
    heap *source = pool ? &pool->spans[device] : bytes < LARGE_FROM ? &memory->small : &memory->large;
    if (pool) {
        source->gpu = memory->large.gpu;
        source->segment_bytes = memory->pool_segment_bytes;
    }
    block *b = malloc(sizeof *b);
    if (!b)
        return NULL;
    *b = (block){.memory = memory, .source = source, .pool = pool, .references = 1};
    b->is_alone = is_alone || (!pool && memory->is_uncached);
    b->place = take(b, (size_t)bytes + red_zone(b));
    if (!b->place) {
        free(b);
        return NULL;
    }
    b->storage.data = b->place->data;
    if (pool)
        pool_retain(pool);
    memory->bytes.allocations++;
    count(memory, (double)(b->place->bytes - red_zone(b)));
    if (is_marked(b)) {
        ASAN_POISON_MEMORY_REGION(b->place->data, b->place->bytes);
        ASAN_UNPOISON_MEMORY_REGION(b->place->data, (size_t)bytes);
    }
    return &b->storage;
}

rille_storage *rille_storage_create(rille_host *host, rille_device device, int64_t bytes, rille_pool *pool) {
    return create(host, device, bytes, pool, false);
}

rille_storage *rille_storage_create_alone(rille_host *host, rille_device device, int64_t bytes) {
    return create(host, device, bytes, NULL, device == RILLE_GPU && bytes >= SMALL_SEGMENT);
}

rille_storage *rille_storage_lend(void *data, void (*release)(void *), void *owner) {
    block *b = malloc(sizeof *b);
    if (!b)
        return NULL;
    *b = (block){.storage = {.data = data}, .references = 1, .release = release, .owner = owner};
    return &b->storage;
}

rille_storage *rille_storage_part(rille_storage *whole, int64_t offset) {
    rille_storage *part = rille_storage_lend((char *)whole->data + offset, NULL, NULL);
    if (part)
        part->whole = rille_storage_retain(whole);
    return part;
}

rille_storage *rille_storage_retain(rille_storage *storage) {
    ((block *)storage)->references++;
    return storage;
}

static void give_back(block *b) {
    if (is_marked(b))
        ASAN_POISON_MEMORY_REGION(b->place->data, b->place->bytes);
    double bytes = (double)(b->place->bytes - red_zone(b));
    (b->is_alone ? heap_free_alone : heap_give_back)(b->source, b->place);
    count(b->memory, -bytes);
    rille_pool_release(b->pool);
}

void rille_storage_release(rille_storage *storage) {
    block *b = (block *)storage;
    if (!b || --b->references > 0)
        return;
    if (b->place)
        give_back(b);
    else if (b->release)
        b->release(b->owner);
    rille_storage_release(storage->whole);
    free(b);
}

const rille_memory *rille_host_memory(rille_host *host, rille_device device) {
    return &host->memory[device].bytes;
}

rille_pool *rille_pool_create(void) {
    rille_pool *pool = malloc(sizeof *pool);
    if (pool)
        *pool = (rille_pool){.references = 1};
    return pool;
}

rille_pool *pool_retain(rille_pool *pool) {
    pool->references++;
    return pool;
}

void rille_pool_release(rille_pool *pool) {
    if (pool && --pool->references == 0) {
        for (int device = 0; device < RILLE_DEVICES; device++)
            heap_trim(&pool->spans[device]);
        free(pool);
    }
}

bool pool_holds(const rille_pool *pool, const rille_storage *storage) {
    return ((const block *)storage)->pool == pool;
}
