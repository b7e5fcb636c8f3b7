// The back end's state, and how its host code reports failure: a function returns NULL, or a message.
#pragma once

#include <cuda_runtime.h>

#include "kernels/flaws.h"
#include "kernels/gpu.h"
#include "kernels/table.h"

// The first bad input that a kernel met since the host last looked. Waiting to hear of each would stall the GPU.
struct Fault {
    int found; // a flaw
    int slot;
    int64_t value, limit; // of a stray index
};

// What kernels tell the host. It is pinned memory, which they write themselves, so no transfer is needed to read it.
struct Reports {
    Fault fault;
    int bits_differ; // in a probe of cuBLASLt
};

// Pinned memory that transfers go through, so that the host need not wait for an upload.
struct Staging {
    static constexpr int BUFFERS = 4;
    static constexpr size_t BYTES = 4 << 20;
    char *memory; // the buffers, one more for downloads that block, and the Reports
    cudaEvent_t emptied[BUFFERS];
    int current;
    size_t used;
};

struct Blas;

// RILLE_CUDA_TILES, with which tests reach every size on every GPU. DECODE is SMALL, except that attention takes its
// kernel for decoding.
enum class Tiles { AS_THEY_PAY, SMALL, LARGE, DECODE };

struct gpu {
    cudaStream_t stream;
    int capability, multiprocessors;
    size_t shared_limit; // of a block
    int *has_fault;      // on the device: the kernel that sets it reports its fault
    Reports *reports;
    Staging staging;
    Blas *blas;
    bool uses_own_gemm;
    Tiles tiles;
    int64_t declined_products;
    const char *cleanup_failure; // of a call that could return none, kept for the next that can
    char message[512], cleanup_message[512];
    char notes[4096]; // lines for the user
};

const char *fail(gpu *device, const char *format, ...) __attribute__((format(printf, 2, 3)));
// `call` is the text of the call, of which the message takes the name.
const char *check(gpu *device, cudaError_t status, const char *call);
void defer_failure(gpu *device, const char *failure);
void add_note(gpu *device, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        if (const char *failure_ = (call))                                                                             \
            return failure_;                                                                                           \
    } while (false)
#define CHECKED(device, call) check(device, call, #call)
#define TRY_CUDA(device, call) TRY(CHECKED(device, call))

const char *open_staging(gpu *device);
void close_staging(gpu *device);
const char *upload(gpu *device, void *to, const void *from, size_t bytes);
const char *download(gpu *device, void *to, const void *from, size_t bytes);
const char *download_later(gpu *device, void *to, const void *from, size_t bytes, void (*done)(void *), void *data);
const char *synchronize(gpu *device);
bool has_failed(gpu *device);

const char *open_blas(gpu *device);
void close_blas(gpu *device);

#define DECLARE_CUDA_BODY(name) const char *cuda_##name(rille_context *, const void *);
EACH_KERNEL(DECLARE_CUDA_BODY)
#define CUDA_BODY(name)                                                                                                \
    static const char *name##_body(rille_context *context, const name##_args *args);                                   \
    const char *cuda_##name(rille_context *context, const void *args) {                                                \
        return name##_body(context, static_cast<const name##_args *>(args));                                           \
    }                                                                                                                  \
    static const char *name##_body(rille_context *context, const name##_args *args)

inline gpu *device_of(const rille_context *context) {
    return static_cast<gpu *>(context->device);
}
