// The CUDA runtime. Device memory is a range of addresses with nothing behind them.
#include <cuda_runtime.h>
#include <map>
#include <random>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "counts.h"

Counts counts;

namespace {

constexpr size_t DEVICE_BYTES = 80'000'000'000, GRANULE = 2 << 20;
constexpr int MULTIPROCESSORS = 132;

// No address of the host's is this large, so touching one faults.
uintptr_t next_address = uintptr_t(1) << 60;
auto &allocations = *new std::map<void *, size_t>;
size_t used_bytes;

long *captured_nodes;

// The engine reads these as token ids, which must differ, or a group's samples would share their rows in training. As
// floats they are next to 0.
void make_up_results(void *to, size_t bytes) {
    static std::minstd_rand generator;
    memset(to, 0, bytes);
    for (size_t i = 0; i < bytes / 4; i++)
        static_cast<int32_t *>(to)[i] = 32 + generator() % 224;
}

} // namespace

void count_launch() {
    ++(captured_nodes ? *captured_nodes : counts.launches);
}

void log_counts(const char *event) {
    static FILE *log = getenv("RILLE_COUNTS_LOG") ? fopen(getenv("RILLE_COUNTS_LOG"), "w") : nullptr;
    timespec now;
    if (!log || clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now) != 0)
        return;
    fprintf(log, R"({"event": "%s", "seconds": %.7f)", event, now.tv_sec + now.tv_nsec / 1e9);
#define FIELD(name) fprintf(log, ", \"" #name "\": %ld", counts.name)
    FIELD(launches), FIELD(uploads), FIELD(downloads), FIELD(uploaded_bytes), FIELD(waits), FIELD(captures);
    FIELD(nodes), FIELD(heuristics), FIELD(repeated_heuristics), FIELD(allocations), FIELD(peak_bytes);
    fputs("}\n", log);
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = {};
    strcpy(properties->name, "counting mock");
    properties->major = 9;
    properties->totalGlobalMem = DEVICE_BYTES;
    properties->multiProcessorCount = MULTIPROCESSORS;
    properties->sharedMemPerBlockOptin = 227 << 10;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    bytes = (bytes + GRANULE - 1) / GRANULE * GRANULE;
    if (bytes > DEVICE_BYTES - used_bytes)
        return cudaErrorMemoryAllocation;
    *memory = reinterpret_cast<void *>(next_address);
    allocations[*memory] = bytes;
    next_address += bytes + GRANULE;
    used_bytes += bytes;
    counts.allocations++;
    counts.peak_bytes = std::max(counts.peak_bytes, long(used_bytes));
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    used_bytes -= allocations[memory];
    allocations.erase(memory);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = DEVICE_BYTES - used_bytes;
    *total_bytes = DEVICE_BYTES;
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    *memory = calloc(bytes, 1);
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *memory) {
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
    if (kind == cudaMemcpyHostToDevice) {
        counts.uploads++;
        counts.uploaded_bytes += bytes;
        return cudaSuccess;
    }
    if (kind == cudaMemcpyDeviceToDevice) {
        count_launch();
        return cudaSuccess;
    }
    counts.downloads++;
    // The first allocation says whether a kernel has met bad input, and the benchmark's earlier release reads it.
    if (from == allocations.begin()->first)
        memset(to, 0, bytes);
    else
        make_up_results(to, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *, int, size_t, cudaStream_t) {
    count_launch();
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) {
    count_launch();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = reinterpret_cast<cudaStream_t>(&counts);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
    counts.waits++;
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void *data) {
    counts.waits++;
    function(data);
    return cudaSuccess;
}

// An event holds the number of waits before it. Any later wait has seen it pass.
struct CUevent_st {
    long waits = -1;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    event->waits = counts.waits;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    counts.waits += event->waits == counts.waits;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

// A graph is the number of its nodes.
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
    counts.captures++;
    captured_nodes = new long();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
    *graph = reinterpret_cast<cudaGraph_t>(captured_nodes);
    captured_nodes = nullptr;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long) {
    *runnable = reinterpret_cast<cudaGraphExec_t>(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t) {
    counts.nodes = *reinterpret_cast<long *>(runnable);
    log_counts("replay");
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
    delete reinterpret_cast<long *>(runnable);
    return cudaSuccess;
}

const char *cudaGetErrorName(cudaError_t) {
    return "cudaErrorMemoryAllocation";
}

const char *cudaGetErrorString(cudaError_t) {
    return "out of memory";
}
