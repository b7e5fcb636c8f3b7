// Transfers through pinned memory, and waiting for the GPU, which is when the host hears of kernels' faults.
#include <algorithm>

#include "kernels/cuda/runtime.cuh"

namespace {

char *buffer(gpu *device, int number) {
    return device->staging.memory + number * Staging::BYTES;
}

// Uploads fill the buffers in turn, and wait only if the GPU is all of them behind.
const char *take_next_buffer(gpu *device) {
    Staging &staging = device->staging;
    TRY_CUDA(device, cudaEventRecord(staging.emptied[staging.current], device->stream));
    int next = (staging.current + 1) % Staging::BUFFERS;
    TRY_CUDA(device, cudaEventSynchronize(staging.emptied[next]));
    staging.current = next;
    staging.used = 0;
    return nullptr;
}

// The argument that holds a kernel's indices.
const char *index_operand(int slot) {
    switch (slot) {
    case SLOT_attention:
    case SLOT_attention_backward:
        return "key_rows";
    case SLOT_route_backward:
    case SLOT_grouped_matmul:
    case SLOT_grouped_outer:
    case SLOT_int8_matmul:
        return "experts";
    case SLOT_int8_rows:
        return "ids";
    case SLOT_token_logprobs:
        return "targets";
    default:
        return "index";
    }
}

const char *describe(gpu *device, const Fault &fault) {
#define KERNEL_NAME(name) #name,
    static const char *const kernels[] = {EACH_KERNEL(KERNEL_NAME)};
    const char *kernel = kernels[fault.slot], *when = " (in an earlier call on the GPU)";
    if (fault.found != FLAW_STRAY_INDEX)
        return fail(device, "%s: %s%s", kernel, flaw_text(flaw(fault.found)), when);
    return fail(device, "%s: %s holds %lld, which is not from 0 to %lld%s", kernel, index_operand(fault.slot),
                (long long)fault.value, (long long)fault.limit - 1, when);
}

} // namespace

const char *open_staging(gpu *device) {
    void *pinned = nullptr;
    TRY_CUDA(device, cudaMallocHost(&pinned, (Staging::BUFFERS + 1) * Staging::BYTES + sizeof(Fault)));
    device->staging.memory = static_cast<char *>(pinned);
    for (cudaEvent_t &event : device->staging.emptied)
        TRY_CUDA(device, cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return nullptr;
}

void close_staging(gpu *device) {
    for (cudaEvent_t event : device->staging.emptied) {
        if (event)
            cudaEventDestroy(event);
    }
    if (device->staging.memory)
        cudaFreeHost(device->staging.memory);
}

const char *upload(gpu *device, void *to, const void *from, size_t bytes) {
    Staging &staging = device->staging;
    for (size_t done = 0; done < bytes;) {
        if (staging.used == Staging::BYTES)
            TRY(take_next_buffer(device));
        size_t some = std::min(bytes - done, Staging::BYTES - staging.used);
        void *pinned = memcpy(buffer(device, staging.current) + staging.used, (const char *)from + done, some);
        staging.used += round_up(some, 64);
        TRY_CUDA(device, cudaMemcpyAsync((char *)to + done, pinned, some, cudaMemcpyHostToDevice, device->stream));
        done += some;
    }
    return nullptr;
}

const char *download(gpu *device, void *to, const void *from, size_t bytes) {
    char *pinned = buffer(device, Staging::BUFFERS);
    for (size_t done = 0; done < bytes; done += Staging::BYTES) {
        size_t some = std::min(bytes - done, Staging::BYTES);
        const char *source = (const char *)from + done;
        TRY_CUDA(device, cudaMemcpyAsync(pinned, source, some, cudaMemcpyDeviceToHost, device->stream));
        TRY(synchronize(device));
        memcpy((char *)to + done, pinned, some);
    }
    return nullptr;
}

const char *synchronize(gpu *device) {
    Fault *fault = reinterpret_cast<Fault *>(buffer(device, Staging::BUFFERS + 1));
    TRY_CUDA(device, cudaMemcpyAsync(fault, device->fault, sizeof(Fault), cudaMemcpyDeviceToHost, device->stream));
    TRY_CUDA(device, cudaStreamSynchronize(device->stream));
    if (const char *failure = device->cleanup_failure) {
        device->cleanup_failure = nullptr;
        return failure;
    }
    if (!fault->found)
        return nullptr;
    TRY_CUDA(device, cudaMemsetAsync(device->fault, 0, sizeof(Fault), device->stream));
    return describe(device, *fault);
}
