// Which GPUs a process sees, and what they are like. It has the memory and the queue of only one.
#include <stdio.h>
#include <vector>

#include "host.h"

using namespace emulator;

namespace {

thread_local int current_device;

// As in CUDA, the list ends before the first entry that names no GPU. A UUID stands for the first GPU.
std::vector<int> visible() {
    const char *installed = getenv("RILLE_EMULATOR_GPUS"), *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = installed ? atoi(installed) : 1;
    std::vector<int> gpus;
    if (list && strncmp(list, "GPU-", 4) == 0)
        return {0};
    for (int gpu = 0; !list && gpu < count; gpu++)
        gpus.push_back(gpu);
    for (int gpu = 0, length = 0; list && sscanf(list, "%d%n", &gpu, &length) == 1 && gpu >= 0 && gpu < count;) {
        gpus.push_back(gpu);
        list += length + (list[length] == ',');
    }
    return gpus;
}

cudaError_t check_device(int device) {
    return device >= 0 && device < visible_gpus() ? cudaSuccess : remember(cudaErrorInvalidDevice);
}

} // namespace

int emulator::visible_gpus() {
    return visible().size();
}

int emulator::current_gpu() {
    return visible()[current_device];
}

cudaError_t cudaDriverGetVersion(int *version) {
    ENTER_RUNTIME();
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    ENTER_RUNTIME();
    *count = visible_gpus();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    ENTER_RUNTIME();
    TRY(check_device(device));
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    ENTER_RUNTIME();
    TRY(check_device(device));
    *properties = {};
    strcpy(properties->name, "emulated GPU");
    snprintf(properties->uuid.bytes, sizeof properties->uuid.bytes, "%d", visible()[device]);
    properties->major = 8;
    properties->totalGlobalMem = device_bytes();
    properties->multiProcessorCount = MULTIPROCESSORS;
    properties->warpSize = WARP_SIZE;
    properties->maxThreadsPerBlock = MAX_THREADS;
    properties->maxThreadsPerMultiProcessor = 1536;
    properties->sharedMemPerBlock = DEFAULT_SHARED_BYTES;
    properties->sharedMemPerBlockOptin = MAX_SHARED_BYTES;
    properties->unifiedAddressing = 1;
    memcpy(properties->maxGridSize, &MAX_GRID, sizeof properties->maxGridSize);
    memcpy(properties->maxThreadsDim, &MAX_BLOCK, sizeof properties->maxThreadsDim);
    return cudaSuccess;
}
