#include "host/tensor/heap.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { SPANS_PER_SEGMENT = 8 };

static size_t aligned(const heap *h, size_t bytes) {
    size_t unit = h->gpu ? 256 : 64;
    return bytes == 0 ? unit : (bytes + unit - 1) / unit * unit;
}

static int class_of(size_t bytes) {
    int shift = 60 - __builtin_clzll(bytes);
    return (shift - 3) * 8 + (int)(bytes >> shift) - 8;
}

static void list_as_free(heap *h, span *s) {
    s->is_free = true;
    LIST_INSERT_HEAD(&h->free[class_of(s->bytes)], s, by_class);
}

// The smallest spans first: that leaves the end of a segment, whose pages were never touched, for last.
static span *find_free(heap *h, size_t bytes) {
    for (int size_class = class_of(bytes); size_class < SIZE_CLASSES; size_class++) {
        for (span *s = LIST_FIRST(&h->free[size_class]); s; s = LIST_NEXT(s, by_class)) {
            if (s->bytes >= bytes)
                return s;
        }
    }
    return NULL;
}

span *heap_take(heap *from, size_t bytes) {
    bytes = aligned(from, bytes);
    span *s = find_free(from, bytes);
    if (!s)
        return NULL;
    LIST_REMOVE(s, by_class);
    s->is_free = false;
    span *rest = s->bytes > bytes ? malloc(sizeof *rest) : NULL;
    if (rest) {
        *rest = (span){.data = s->data + bytes, .bytes = s->bytes - bytes, .before = s, .after = s->after};
        if (s->after)
            s->after->before = rest;
        s->after = rest;
        s->bytes = bytes;
        list_as_free(from, rest);
    }
    return s;
}

static span *joined(span *first, span *second) {
    first->bytes += second->bytes;
    first->after = second->after;
    if (second->after)
        second->after->before = first;
    free(second);
    return first;
}

void heap_give_back(heap *to, span *used) {
    if (used->after && used->after->is_free) {
        LIST_REMOVE(used->after, by_class);
        used = joined(used, used->after);
    }
    if (used->before && used->before->is_free) {
        LIST_REMOVE(used->before, by_class);
        used = joined(used->before, used);
    }
    list_as_free(to, used);
}

static void *map(const heap *h, size_t bytes) {
    if (h->gpu)
        return h->gpu->backend->allocate(h->gpu->device, bytes);
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, bytes, MADV_HUGEPAGE);
    return data;
}

span *heap_take_alone(heap *from, size_t bytes) {
    span *s = malloc(sizeof *s);
    void *data = s ? map(from, bytes) : NULL;
    if (!data) {
        free(s);
        return NULL;
    }
    *s = (span){.data = data, .bytes = bytes};
    from->reserved += bytes;
    return s;
}

void heap_free_alone(heap *from, span *used) {
    if (from->gpu)
        from->gpu->backend->release(from->gpu->device, used->data);
    else
        munmap(used->data, used->bytes);
    from->reserved -= used->bytes;
    free(used);
}

static bool add_segment(heap *h, size_t bytes) {
    span *s = class_of(bytes) < SIZE_CLASSES ? heap_take_alone(h, bytes) : NULL;
    if (s)
        list_as_free(h, s);
    return s != NULL;
}

// The end of a segment that holds only one or two spans is mostly lost, so large spans get larger segments.
bool heap_grow(heap *h, size_t bytes) {
    bytes = aligned(h, bytes);
    size_t ample = h->segment_bytes;
    while (ample < SPANS_PER_SEGMENT * bytes && ample < h->largest_segment_bytes)
        ample *= 2;
    for (; ample > bytes && ample >= h->segment_bytes; ample /= 2) {
        if (add_segment(h, ample))
            return true;
    }
    return add_segment(h, bytes);
}

void heap_trim(heap *h) {
    for (int size_class = 0; size_class < SIZE_CLASSES; size_class++) {
        for (span *s = LIST_FIRST(&h->free[size_class]), *next = NULL; s; s = next) {
            next = LIST_NEXT(s, by_class);
            if (!s->before && !s->after) {
                LIST_REMOVE(s, by_class);
                heap_free_alone(h, s);
            }
        }
    }
}
