#include "host/tensor/gpu.h"

#include <dlfcn.h>
#include <stdio.h>

#include "host/tensor/allocator.h"

int gpu_status(rille_host *host, const char *failure) {
    return failure ? host_fail(host, "%s", failure) : 0;
}

int rille_gpu_open(rille_host *host, const char *path, int rank, int ranks) {
    // Never closed: the CUDA runtime inside has threads and exit handlers.
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return host_fail(host, "its plug-in does not load: %s", dlerror());
    const gpu_backend *backend = dlsym(library, "rille_gpu_backend");
    if (!backend || backend->version != GPU_BACKEND_VERSION)
        return host_fail(host, "%s is not the plug-in of this build of Rille", path);
    gpu *device = backend->create();
    if (!device)
        return host_fail(host, "out of memory");
    if (gpu_status(host, backend->open(device, rank, ranks, &host->gpu.facts)) != 0) {
        backend->destroy(device);
        return -1;
    }
    host->gpu.backend = backend;
    host->gpu.device = device;
    allocator_init_on_gpu(&host->memory[RILLE_GPU], &host->gpu);
    return 0;
}

void gpu_finish(host_gpu *own) {
    if (own->backend)
        own->backend->synchronize(own->device);
}

void gpu_close(host_gpu *own) {
    if (own->backend)
        own->backend->destroy(own->device);
}

int rille_gpu_ordinal(rille_host *host) {
    return host->gpu.facts.ordinal;
}

int rille_gpu_count(rille_host *host) {
    return host->gpu.facts.count;
}

void *rille_gpu_stream(rille_host *host) {
    return host->gpu.facts.stream;
}

const char *rille_gpu_name(rille_host *host) {
    return host->gpu.facts.name;
}

double rille_gpu_bytes(rille_host *host) {
    return (double)host->gpu.facts.bytes;
}

double rille_gpu_free_bytes(rille_host *host) {
    size_t bytes = 0;
    return gpu_status(host, host->gpu.backend->free_bytes(host->gpu.device, &bytes)) != 0 ? -1 : (double)bytes;
}

double rille_gpu_declined_products(rille_host *host) {
    return host->gpu.backend ? (double)*host->gpu.facts.declined_products : 0;
}

char *rille_gpu_notes(rille_host *host) {
    return host->gpu.facts.notes;
}

rille_kernel_body rille_gpu_body(rille_host *host, int slot) {
    return host->gpu.backend->bodies[slot];
}

int rille_gpu_upload(rille_host *host, void *to, const void *from, size_t bytes) {
    return gpu_status(host, host->gpu.backend->upload(host->gpu.device, to, from, bytes));
}

void rille_gpu_spoil(void *host, const char *reason) {
    host_gpu *own = &((rille_host *)host)->gpu;
    snprintf(own->spoiled_by, sizeof own->spoiled_by, "%s", reason);
    atomic_store(&own->is_spoiled, true);
}

// A kernel's bad input may be no more than a result of what spoiled the GPU.
static int status_after_waiting(rille_host *host, const char *failure) {
    return gpu_status(host, atomic_load(&host->gpu.is_spoiled) ? host->gpu.spoiled_by : failure);
}

int rille_gpu_download(rille_host *host, void *to, const void *from, size_t bytes) {
    return status_after_waiting(host, host->gpu.backend->download(host->gpu.device, to, from, bytes));
}

int rille_gpu_synchronize(rille_host *host) {
    return status_after_waiting(host, host->gpu.backend->synchronize(host->gpu.device));
}

int rille_gpu_check(rille_host *host) {
    bool has_failed = atomic_load(&host->gpu.is_spoiled) || host->gpu.backend->has_failed(host->gpu.device);
    return has_failed ? rille_gpu_synchronize(host) : 0;
}

static void on_mark(void *data) {
    rille_host *host = data;
    atomic_fetch_add(&host->gpu.marks_reached, 1);
    rille_host_wake(host);
}

int64_t rille_gpu_mark(rille_host *host, void *to, const void *from, size_t bytes) {
    if (gpu_status(host, host->gpu.backend->download_later(host->gpu.device, to, from, bytes, on_mark, host)) != 0)
        return -1;
    return ++host->gpu.marks;
}

int rille_gpu_has_reached(rille_host *host, int64_t mark) {
    if (atomic_load(&host->gpu.marks_reached) >= mark)
        return 1;
    return gpu_status(host, host->gpu.backend->poll(host->gpu.device));
}

void rille_gpu_time_kernels(rille_host *host) {
    host->gpu.times_kernels = true;
}
