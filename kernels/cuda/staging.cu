// Transfers through pinned memory, and waiting for the GPU, which is when the host hears of kernels' faults.
#include <algorithm>
#include <new>

#include "kernels/cuda/runtime.cuh"

namespace {

char *buffer(gpu *device, int number) {
    return device->staging.memory + number * Staging::BYTES;
}

// Transfers fill the buffers in turn, and wait only if the GPU is all of them behind.
const char *take_next_buffer(gpu *device) {
    Staging &staging = device->staging;
    TRY_CUDA(device, cudaEventRecord(staging.emptied[staging.current], device->stream));
    int next = (staging.current + 1) % Staging::BUFFERS;
    TRY_CUDA(device, cudaEventSynchronize(staging.emptied[next]));
    staging.current = next;
    staging.used = 0;
    return nullptr;
}

// Room in the current buffer, which is used again only after the work that is queued next.
const char *take_room(gpu *device, size_t bytes, char **room) {
    Staging &staging = device->staging;
    if (staging.used + bytes > Staging::BYTES)
        TRY(take_next_buffer(device));
    *room = buffer(device, staging.current) + staging.used;
    staging.used += round_up(bytes, 64);
    return nullptr;
}

// The last leg of a download. It lies in pinned memory, just before the bytes.
struct alignas(64) Delivery {
    void *to;
    size_t bytes;
    void (*done)(void *);
    void *data;
};

void deliver(void *room) {
    const Delivery *delivery = static_cast<Delivery *>(room);
    if (delivery->bytes > 0)
        memcpy(delivery->to, delivery + 1, delivery->bytes);
    if (delivery->done)
        delivery->done(delivery->data);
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
    TRY_CUDA(device, cudaMallocHost(&pinned, (Staging::BUFFERS + 1) * Staging::BYTES + sizeof(Reports)));
    device->staging.memory = static_cast<char *>(pinned);
    device->reports = new (buffer(device, Staging::BUFFERS + 1)) Reports();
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
    for (size_t done = 0; done < bytes; done += Staging::BYTES) {
        size_t some = std::min(bytes - done, Staging::BYTES);
        char *pinned = nullptr;
        TRY(take_room(device, some, &pinned));
        memcpy(pinned, (const char *)from + done, some);
        TRY_CUDA(device, cudaMemcpyAsync((char *)to + done, pinned, some, cudaMemcpyHostToDevice, device->stream));
    }
    return nullptr;
}

const char *download_later(gpu *device, void *to, const void *from, size_t bytes, void (*done)(void *), void *data) {
    size_t skipped = 0;
    do {
        size_t some = std::min(bytes - skipped, Staging::BYTES - sizeof(Delivery));
        char *room = nullptr;
        TRY(take_room(device, sizeof(Delivery) + some, &room));
        Delivery *delivery =
            new (room) Delivery{(char *)to + skipped, some, skipped + some == bytes ? done : nullptr, data};
        if (some > 0)
            TRY_CUDA(device, cudaMemcpyAsync(delivery + 1, (const char *)from + skipped, some, cudaMemcpyDeviceToHost,
                                             device->stream));
        TRY_CUDA(device, cudaLaunchHostFunc(device->stream, deliver, delivery));
        skipped += some;
    } while (skipped < bytes);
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
    TRY_CUDA(device, cudaStreamSynchronize(device->stream));
    if (const char *failure = device->cleanup_failure) {
        device->cleanup_failure = nullptr;
        return failure;
    }
    const Fault fault = device->reports->fault;
    if (!fault.found)
        return nullptr;
    device->reports->fault = {};
    TRY_CUDA(device, cudaMemsetAsync(device->has_fault, 0, sizeof(int), device->stream));
    return describe(device, fault);
}

// A kernel may be writing the report meanwhile.
bool has_failed(gpu *device) {
    return device->cleanup_failure || *static_cast<volatile int *>(&device->reports->fault.found);
}
