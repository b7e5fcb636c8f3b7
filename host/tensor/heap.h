// Cuts large segments of memory into spans, and joins free neighbours again. Fresh pages cost more than most kernels;
// this way the pages of a step's activations serve for its gradients, whatever their sizes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

#include "host/runtime/host.h"

// Eight classes for each power of two, from 64 bytes to 2^48.
enum { SIZE_CLASSES = 8 * 42 + 1 };

typedef struct span {
    char *data; // aligned to 64 bytes, or on a GPU to 256
    size_t bytes;
    bool is_free;
    struct span *before, *after; // within its segment
    LIST_ENTRY(span) by_class;
} span;

// All zeros but for `gpu` and the segments' sizes at first.
typedef struct {
    const host_gpu *gpu; // whose memory it is; NULL for the host's
    size_t segment_bytes, reserved;
    size_t largest_segment_bytes; // up to which that is doubled for large spans; 0 if it never is
    LIST_HEAD(, span) free[SIZE_CLASSES];
} heap;

// NULL if no free span is large enough.
span *heap_take(heap *from, size_t bytes);
void heap_give_back(heap *to, span *used);
// Adds a segment with room for `bytes`. False if the system refuses.
bool heap_grow(heap *h, size_t bytes);
// Adds a segment of exactly that size and takes it, so that a sanitizer sees its ends. NULL if the system refuses.
span *heap_take_alone(heap *from, size_t bytes);
// Gives back what that took.
void heap_free_alone(heap *from, span *used);
// Returns the segments that are wholly free to the system.
void heap_trim(heap *h);
