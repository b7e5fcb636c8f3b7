// Cuts large segments of memory into spans, and joins free neighbours again. Fresh pages cost more than most kernels;
// this way the pages of a step's activations serve for its gradients, whatever their sizes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

// Eight classes for each power of two, from 64 bytes to 2^48.
enum { SIZE_CLASSES = 8 * 42 + 1 };

typedef struct span {
    char *data; // aligned to 64 bytes
    size_t bytes;
    bool is_free;
    struct span *before, *after; // within its segment
    LIST_ENTRY(span) by_class;
} span;

// All zeros but for `segment_bytes` at first.
typedef struct {
    size_t segment_bytes, reserved;
    LIST_HEAD(, span) free[SIZE_CLASSES];
} heap;

// NULL if no free span is large enough.
span *heap_take(heap *from, size_t bytes);
void heap_give_back(heap *to, span *used);
// Adds a segment with room for `bytes`. False if the system refuses.
bool heap_grow(heap *h, size_t bytes);
// Returns the segments that are wholly free to the system.
void heap_trim(heap *h);
