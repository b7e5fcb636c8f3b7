// Device and pinned memory, and copies. The books change at the call; the bytes and ASan's view of them change in the
// queue's order, so work that was queued before a block is freed may still use it.
#include <deque>
#include <map>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#include "host.h"

using namespace emulator;

namespace {

constexpr size_t ALIGNMENT = 256, RED_ZONE = 256;
// Small blocks rest this long before they are used again, so that a stale pointer meets poison.
constexpr size_t RESTING_BYTES = 128 << 10;

struct Allocation {
    size_t bytes;
    Ticket ready;
};

auto &allocations = immortal<std::map<const char *, Allocation>>();
// A slot of 2^order bytes holds one block between red zones. These are the free ones, oldest first.
auto &free_slots = immortal<std::map<int, std::deque<char *>>>();
size_t device_bytes_used;

int slot_order(size_t bytes) {
    return 64 - __builtin_clzll(bytes + bytes / 8 + 2 * RED_ZONE - 1);
}

size_t charge_for(size_t bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

char *take_slot(int order) {
    std::deque<char *> &slots = free_slots[order];
    if (slots.size() <= RESTING_BYTES >> order)
        return extend_arena(size_t{1} << order);
    char *slot = slots.front();
    slots.pop_front();
    return slot;
}

cudaError_t forget(void *pointer, Space space, size_t *bytes) {
    auto found = allocations.find(static_cast<char *>(pointer));
    if (found == allocations.end() || space_of(pointer) != space)
        return REFUSE(cudaErrorInvalidValue, "%p is not the start of a live allocation of this kind", pointer);
    *bytes = found->second.bytes;
    allocations.erase(found);
    return cudaSuccess;
}

cudaError_t check_range(const char *role, const void *pointer, size_t bytes) {
    if (space_of(pointer) == Space::PAGEABLE)
        return REFUSE(cudaErrorInvalidValue, "the %s is pageable memory, which makes the call wait", role);
    if (!is_allocated(pointer, bytes))
        return REFUSE(cudaErrorInvalidValue, "the %s, %zu bytes at %p, is not within one allocation", role, bytes,
                      pointer);
    return cudaSuccess;
}

cudaMemcpyKind direction(const void *to, const void *from) {
    if (in_arena(from))
        return in_arena(to) ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
    return in_arena(to) ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

} // namespace

size_t emulator::device_bytes() {
    const char *megabytes = getenv("RILLE_EMULATOR_MEGABYTES");
    return (megabytes ? strtoull(megabytes, nullptr, 10) : 512) << 20;
}

Space emulator::space_of(const void *pointer) {
    return in_arena(pointer) ? Space::DEVICE : is_allocated(pointer, 0) ? Space::PINNED : Space::PAGEABLE;
}

bool emulator::is_allocated(const void *pointer, size_t bytes) {
    auto after = allocations.upper_bound(static_cast<const char *>(pointer));
    if (after == allocations.begin())
        return false;
    auto [start, allocation] = *--after;
    size_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(start);
    return offset <= allocation.bytes && bytes <= allocation.bytes - offset;
}

Ticket emulator::ticket_of_allocation(const void *pointer) {
    return is_allocated(pointer, 0) ? (--allocations.upper_bound(static_cast<const char *>(pointer)))->second.ready : 0;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    ENTER_RUNTIME();
    TRY(check_no_capture());
    if (bytes == 0) {
        *pointer = nullptr;
        return cudaSuccess;
    }
    size_t capacity = device_bytes();
    bool fits = bytes <= capacity && device_bytes_used + charge_for(bytes) <= capacity;
    char *slot = fits ? take_slot(slot_order(bytes)) : nullptr;
    if (!slot)
        return remember(cudaErrorMemoryAllocation);
    char *block = slot + RED_ZONE;
    device_bytes_used += charge_for(bytes);
    Ticket ready = enqueue([=] {
        __asan_unpoison_memory_region(block, bytes);
        memset(block, POISON, bytes);
    });
    allocations[block] = {bytes, ready};
    *pointer = block;
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    ENTER_RUNTIME();
    TRY(check_no_capture());
    if (!pointer)
        return cudaSuccess;
    size_t bytes = 0;
    TRY(forget(pointer, Space::DEVICE, &bytes));
    device_bytes_used -= charge_for(bytes);
    free_slots[slot_order(bytes)].push_back(static_cast<char *>(pointer) - RED_ZONE);
    enqueue([=] { __asan_poison_memory_region(pointer, bytes); });
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    ENTER_RUNTIME();
    *total = device_bytes();
    *free = *total - device_bytes_used;
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
    ENTER_RUNTIME();
    TRY(check_no_capture());
    void *block = nullptr;
    if (bytes > 0) {
        if (posix_memalign(&block, ALIGNMENT, bytes) != 0)
            return remember(cudaErrorMemoryAllocation);
        memset(block, POISON, bytes);
        allocations[static_cast<char *>(block)] = {bytes, 0};
    }
    *pointer = block;
    return cudaSuccess;
}

// The header's cudaMallocHost for typed pointers calls this.
cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    return flags == cudaHostAllocDefault ? cudaMallocHost(pointer, bytes) : remember(cudaErrorNotSupported);
}

cudaError_t cudaFreeHost(void *pointer) {
    ENTER_RUNTIME();
    TRY(check_no_capture());
    if (!pointer)
        return cudaSuccess;
    size_t bytes;
    TRY(forget(pointer, Space::PINNED, &bytes));
    enqueue([=] { free(pointer); });
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    ENTER_RUNTIME();
    if (bytes == 0)
        return check_stream(stream);
    if (kind != cudaMemcpyDefault && kind != direction(to, from))
        return REFUSE(cudaErrorInvalidMemcpyDirection, "the kind is %d, but the pointers ask for %d", kind,
                      direction(to, from));
    TRY(check_range("source", from, bytes));
    TRY(check_range("destination", to, bytes));
    uintptr_t distance = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
    if (distance < bytes || -distance < bytes)
        return REFUSE(cudaErrorInvalidValue, "the source and the destination overlap");
    return submit(stream, [=] { memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    ENTER_RUNTIME();
    if (bytes == 0)
        return check_stream(stream);
    TRY(check_range("destination", to, bytes));
    return submit(stream, [=] { memset(to, value, bytes); });
}
