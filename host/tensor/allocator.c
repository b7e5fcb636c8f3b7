#include "host/tensor/allocator.h"

#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "host/runtime/host.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)0)
#endif

enum {
    MAPPED_FROM = 128 * 1024, // smaller blocks come from malloc
    LARGER_CLASSES = 3,       // batches vary in length, so a somewhat larger block will do
    CACHE_ALLOWANCE = 64 << 20,
};

typedef struct block {
    rille_storage storage; // first, so that a storage is its block
    allocator *pool;
    int references, size_class;
    LIST_ENTRY(block) by_class;
    TAILQ_ENTRY(block) by_age;
} block;

static size_t class_bytes(int size_class) {
    return (size_t)(8 + size_class % 8) << (3 + size_class / 8);
}

static int class_for(int64_t bytes) {
    if (bytes <= 64)
        return 0;
    int shift = 60 - __builtin_clzll((unsigned long long)bytes - 1);
    return (shift - 3) * 8 + (int)((bytes - 1) >> shift) - 7;
}

static void *system_allocate(size_t bytes) {
    void *data = NULL;
    if (bytes < MAPPED_FROM)
        return posix_memalign(&data, 64, bytes) == 0 ? data : NULL;
    data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, bytes, MADV_HUGEPAGE);
    return data;
}

static void system_free(void *data, size_t bytes) {
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    if (bytes < MAPPED_FROM)
        free(data);
    else
        munmap(data, bytes);
}

static void uncache(allocator *pool, block *b) {
    LIST_REMOVE(b, by_class);
    TAILQ_REMOVE(&pool->by_age, b, by_age);
    pool->bytes.cached -= (double)class_bytes(b->size_class);
}

void allocator_init(allocator *pool) {
    *pool = (allocator){0};
    TAILQ_INIT(&pool->by_age);
}

void allocator_trim(allocator *pool, double bytes) {
    block *oldest = TAILQ_FIRST(&pool->by_age);
    while (oldest && pool->bytes.cached > bytes) {
        block *next = TAILQ_NEXT(oldest, by_age);
        uncache(pool, oldest);
        system_free(oldest->storage.data, class_bytes(oldest->size_class));
        free(oldest);
        oldest = next;
    }
}

static block *reuse(allocator *pool, int size_class) {
    for (int larger = size_class; larger <= size_class + LARGER_CLASSES && larger < SIZE_CLASSES; larger++) {
        block *b = LIST_FIRST(&pool->by_class[larger]);
        if (b) {
            uncache(pool, b);
            return b;
        }
    }
    return NULL;
}

static block *grow(allocator *pool, int size_class) {
    size_t bytes = class_bytes(size_class);
    // The cache may fill the room below the highest use so far, and little more.
    allocator_trim(pool, CACHE_ALLOWANCE + fmax(0, pool->bytes.peak - pool->bytes.live - (double)bytes));
    void *data = system_allocate(bytes);
    if (!data) {
        allocator_trim(pool, 0);
        data = system_allocate(bytes);
    }
    if (!data)
        return NULL;
    block *b = malloc(sizeof *b);
    if (!b) {
        system_free(data, bytes);
        return NULL;
    }
    *b = (block){.storage = {data, 0}, .pool = pool, .size_class = size_class};
    return b;
}

rille_storage *rille_storage_create(rille_host *host, int64_t bytes) {
    allocator *pool = &host->memory;
    int size_class = class_for(bytes);
    if (size_class >= SIZE_CLASSES)
        return NULL;
    block *b = reuse(pool, size_class);
    if (!b)
        b = grow(pool, size_class);
    if (!b)
        return NULL;
    b->references = 1;
    pool->bytes.live += (double)class_bytes(b->size_class);
    pool->bytes.peak = fmax(pool->bytes.peak, pool->bytes.live);
    ASAN_POISON_MEMORY_REGION(b->storage.data, class_bytes(b->size_class));
    ASAN_UNPOISON_MEMORY_REGION(b->storage.data, (size_t)bytes);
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
    allocator *pool = b->pool;
    size_t bytes = class_bytes(b->size_class);
    ASAN_POISON_MEMORY_REGION(storage->data, bytes);
    LIST_INSERT_HEAD(&pool->by_class[b->size_class], b, by_class);
    TAILQ_INSERT_TAIL(&pool->by_age, b, by_age);
    pool->bytes.live -= (double)bytes;
    pool->bytes.cached += (double)bytes;
}

const rille_memory *rille_host_memory(rille_host *host) {
    return &host->memory.bytes;
}
