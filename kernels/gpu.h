// What the host needs of a GPU back end. That is a shared library, which exports one of these as `rille_gpu_backend`.
#pragma once

#include <stdbool.h>

#include "rille_kernel.h"

// The host and the back end come from one build. Raise this when the table of kernels or this file changes.
enum { GPU_BACKEND_VERSION = 8 };

// One GPU and one stream. Everything runs in the order of the calls, so freed memory may be used again at once.
typedef struct gpu gpu;

typedef struct {
    char name[320];     // with all else that decides a result's bits
    int ordinal, count; // among the GPUs that this process sees
    size_t bytes;
    void *stream;
    const int64_t *declined_products; // so far, that the vendor's library should have taken and did not
    char *notes;                      // lines for the user; the host empties it when it has shown them
} gpu_facts;

// A function that returns a string returns NULL on success. The message lasts until the next call.
typedef struct {
    int version;
    const rille_kernel_body *bodies; // by slot

    // NULL if memory runs out. Otherwise destroy it, whether or not `open` succeeds.
    gpu *(*create)(void);
    // For process `rank` of the `ranks` on this host, each of which needs a GPU of its own.
    const char *(*open)(gpu *, int rank, int ranks, gpu_facts *facts);
    void (*destroy)(gpu *);

    // NULL if there is no room.
    void *(*allocate)(gpu *, size_t bytes);
    void (*release)(gpu *, void *memory);
    // What no process has allocated.
    const char *(*free_bytes)(gpu *, size_t *bytes);

    // `from` may change as soon as this returns.
    const char *(*upload)(gpu *, void *to, const void *from, size_t bytes);
    // These two block until all earlier work is done, and report the first bad input that a kernel met.
    const char *(*download)(gpu *, void *to, const void *from, size_t bytes);
    const char *(*synchronize)(gpu *);
    // Returns at once. After all earlier work, another thread fills `to`, which may have no bytes, and calls
    // `done(data)`. If the GPU fails it never does, and `poll` says why.
    const char *(*download_later)(gpu *, void *to, const void *from, size_t bytes, void (*done)(void *), void *data);
    // Whether `synchronize` has something to report of the work that is done by now.
    bool (*has_failed)(gpu *);
    const char *(*poll)(gpu *);

    // Bodies that are called between these two are recorded, and not run. `graph` is NULL after a failure.
    const char *(*begin_capture)(gpu *);
    const char *(*end_capture)(gpu *, void **graph);
    const char *(*replay)(gpu *, void *graph);
    void (*destroy_graph)(gpu *, void *graph);
} gpu_backend;
