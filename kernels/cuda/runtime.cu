// Opening the GPU, its memory and its graphs: the back end that kernels/gpu.h describes.
#include "kernels/cuda/runtime.cuh"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

const char *fail(gpu *device, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(device->message, sizeof device->message, format, values);
    va_end(values);
    return device->message;
}

const char *check(gpu *device, cudaError_t status, const char *call) {
    if (status == cudaSuccess)
        return nullptr;
    cudaGetLastError(); // or a library would later take it for its own
    return fail(device, "%.*s failed: %s (%s)", int(strcspn(call, "(")), call, cudaGetErrorString(status),
                cudaGetErrorName(status));
}

void defer_failure(gpu *device, const char *failure) {
    if (failure && !device->cleanup_failure) {
        snprintf(device->cleanup_message, sizeof device->cleanup_message, "%s", failure);
        device->cleanup_failure = device->cleanup_message;
    }
}

// One that finds no room is cut short.
void add_note(gpu *device, const char *format, ...) {
    const size_t used = strlen(device->notes);
    va_list values;
    va_start(values, format);
    vsnprintf(device->notes + used, sizeof device->notes - used, format, values);
    va_end(values);
}

namespace {

const char *count_devices(gpu *device, int &count) {
    int driver = 0;
    TRY_CUDA(device, cudaDriverGetVersion(&driver));
    if (driver == 0)
        return "no NVIDIA driver is installed (libcuda.so.1 was not found)";
    if (driver / 1000 < CUDART_VERSION / 1000)
        return fail(device, "the NVIDIA driver supports CUDA %d.%d, but this build needs %d; update it, or build anew",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0))
        return getenv("CUDA_VISIBLE_DEVICES") ? "CUDA_VISIBLE_DEVICES names no GPU that the driver finds"
                                              : "the NVIDIA driver finds no GPU";
    return check(device, status, "cudaGetDeviceCount");
}

// A launcher may have narrowed CUDA_VISIBLE_DEVICES to each rank's own GPU. If that is the same for two ranks, it shows
// at their first call together.
const char *choose_device(gpu *device, int rank, int ranks, gpu_facts *facts) {
    TRY(count_devices(device, facts->count));
    bool is_narrowed = facts->count == 1 && getenv("CUDA_VISIBLE_DEVICES");
    ranks = std::max(ranks, rank + 1);
    if (ranks > facts->count && !is_narrowed)
        return fail(device, "this host has %d ranks, but %d GPU%s; each rank needs its own", ranks, facts->count,
                    facts->count == 1 ? "" : "s");
    facts->ordinal = is_narrowed ? 0 : rank;
    return nullptr;
}

const char *choose_gemm(gpu *device) {
    const char *choice = getenv("RILLE_CUDA_GEMM");
    device->uses_own_gemm = choice && strcmp(choice, "own") == 0;
    if (choice && *choice && !device->uses_own_gemm && strcmp(choice, "cublaslt") != 0)
        return fail(device, "RILLE_CUDA_GEMM must be cublaslt or own, got %.40s", choice);
    return nullptr;
}

const char *choose_tiles(gpu *device) {
    const char *choice = getenv("RILLE_CUDA_TILES");
    if (!choice || !*choice)
        return nullptr;
    if (strcmp(choice, "small") == 0)
        device->tiles = Tiles::SMALL;
    else if (strcmp(choice, "large") == 0)
        device->tiles = Tiles::LARGE;
    else if (strcmp(choice, "decode") == 0)
        device->tiles = Tiles::DECODE;
    else
        return fail(device, "RILLE_CUDA_TILES must be small, large or decode, got %.40s", choice);
    return nullptr;
}

gpu *create() {
    return static_cast<gpu *>(calloc(1, sizeof(gpu)));
}

const char *open(gpu *device, int rank, int ranks, gpu_facts *facts) {
    TRY(choose_gemm(device));
    TRY(choose_tiles(device));
    TRY(choose_device(device, rank, ranks, facts));
    cudaDeviceProp properties;
    TRY_CUDA(device, cudaGetDeviceProperties(&properties, facts->ordinal));
    if (properties.major < 8)
        return fail(device, "%s has compute capability %d.%d, and Rille needs 8.0 (Ampere) or later", properties.name,
                    properties.major, properties.minor);
    device->capability = 10 * properties.major + properties.minor;
    device->shared_limit = properties.sharedMemPerBlockOptin;
    device->multiprocessors = properties.multiProcessorCount;
    TRY_CUDA(device, cudaSetDevice(facts->ordinal));
    TRY_CUDA(device, cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking));
    TRY_CUDA(device, cudaMalloc(&device->has_fault, sizeof(int)));
    TRY_CUDA(device, cudaMemsetAsync(device->has_fault, 0, sizeof(int), device->stream));
    TRY(open_staging(device));
    TRY(open_blas(device));
    snprintf(facts->name, sizeof facts->name, "%s (%s)", properties.name,
             device->uses_own_gemm ? "own GEMM" : "cuBLASLt");
    facts->bytes = properties.totalGlobalMem;
    facts->stream = device->stream;
    facts->declined_products = &device->declined_products;
    facts->notes = device->notes;
    return nullptr;
}

// Nobody is left to hear of a failure here.
void destroy(gpu *device) {
    if (device->stream) {
        cudaStreamSynchronize(device->stream);
        close_blas(device);
        close_staging(device);
        cudaFree(device->has_fault);
        cudaStreamDestroy(device->stream);
    }
    free(device);
}

void *allocate(gpu *device, size_t bytes) {
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, bytes);
    const char *failure = check(device, status, "cudaMalloc");
    if (status != cudaErrorMemoryAllocation)
        defer_failure(device, failure);
    return failure ? nullptr : memory;
}

// cudaFree does not promise to wait for kernels that still use the memory.
void release(gpu *device, void *memory) {
    defer_failure(device, CHECKED(device, cudaStreamSynchronize(device->stream)));
    defer_failure(device, CHECKED(device, cudaFree(memory)));
}

const char *free_bytes(gpu *device, size_t *bytes) {
    size_t total = 0;
    return CHECKED(device, cudaMemGetInfo(bytes, &total));
}

const char *poll(gpu *device) {
    cudaError_t status = cudaStreamQuery(device->stream);
    return status == cudaErrorNotReady ? nullptr : check(device, status, "cudaStreamQuery");
}

// Other threads of a program that embeds Rille stay free to use CUDA meanwhile.
const char *begin_capture(gpu *device) {
    return CHECKED(device, cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeThreadLocal));
}

const char *end_capture(gpu *device, void **result) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    *result = nullptr;
    TRY_CUDA(device, cudaStreamEndCapture(device->stream, &graph));
    cudaError_t status = cudaGraphInstantiate(&runnable, graph, 0);
    defer_failure(device, CHECKED(device, cudaGraphDestroy(graph)));
    TRY(check(device, status, "cudaGraphInstantiate"));
    *result = runnable;
    return nullptr;
}

const char *replay(gpu *device, void *graph) {
    return CHECKED(device, cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), device->stream));
}

void destroy_graph(gpu *device, void *graph) {
    defer_failure(device, CHECKED(device, cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph))));
}

#define CUDA_BODY_ENTRY(name) cuda_##name,
const rille_kernel_body bodies[] = {EACH_KERNEL(CUDA_BODY_ENTRY)};

} // namespace

extern "C" __attribute__((visibility("default"))) const gpu_backend rille_gpu_backend = {
    GPU_BACKEND_VERSION, bodies,      create,   open,         destroy,        allocate,   release,
    free_bytes,          upload,      download, synchronize,  download_later, has_failed, poll,
    begin_capture,       end_capture, replay,   destroy_graph};
