// Starting kernels. A kernel has one struct as its parameter, and grids and blocks have one dimension. Their sizes
// follow from shapes alone, never from a tensor's contents, so a captured launch stays right.
#pragma once

#include <type_traits>

#include "kernels/cuda/hardware.cuh"
#include "kernels/cuda/runtime.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32, THREADS = 256, MAX_THREADS = 1024;
constexpr unsigned ALL_LANES = 0xffffffff;

struct Geometry {
    int64_t blocks;
    int threads;
    size_t shared_bytes = 0;
};

inline Geometry thread_for_each(int64_t count) {
    return {ceil_div(count, THREADS), THREADS};
}

inline Geometry warp_for_each(int64_t count) {
    return thread_for_each(count * WARP);
}

// The size of a block that shares a row. It follows from the row alone, and so does the order of the row's sums.
inline int threads_for_row(int64_t width, int per_thread) {
    return int(min_i64(MAX_THREADS, round_up(max_i64(1, ceil_div(width, per_thread)), WARP)));
}

// For a kernel with two sizes of tile, which must give the same bits. The large ones pay if the rows fill them, and
// their blocks the GPU.
inline bool takes_large_tiles(const rille_context *context, bool would_be_full, int64_t blocks) {
    const gpu *device = device_of(context);
    if (device->tiles != Tiles::AS_THEY_PAY)
        return device->tiles == Tiles::LARGE;
    return would_be_full && blocks >= device->multiprocessors;
}

DEVICE int64_t grid_thread() {
    return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

DEVICE int lane() {
    return threadIdx.x % WARP;
}

DEVICE int warp() {
    return threadIdx.x / WARP;
}

template <class Parameters>
const char *launch(rille_context *context, void (*kernel)(Parameters), Geometry geometry, Parameters parameters) {
    gpu *device = device_of(context);
    if (geometry.blocks == 0)
        return nullptr;
    if (geometry.blocks > INT32_MAX || geometry.shared_bytes > device->shared_limit)
        return fail(device, "the sizes are too large for this GPU: %lld blocks with %zu bytes of shared memory",
                    (long long)geometry.blocks, geometry.shared_bytes);
    const void *address = kernel_address(kernel);
    if (geometry.shared_bytes > 48 << 10)
        TRY_CUDA(device, cudaFuncSetAttribute(address, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              int(geometry.shared_bytes)));
    void *arguments[] = {&parameters};
    return CHECKED(device, cudaLaunchKernel(address, dim3(unsigned(geometry.blocks)), dim3(geometry.threads), arguments,
                                            geometry.shared_bytes, device->stream));
}

inline const char *clear(rille_context *context, void *memory, size_t bytes) {
    gpu *device = device_of(context);
    return bytes == 0 ? nullptr : CHECKED(device, cudaMemsetAsync(memory, 0, bytes, device->stream));
}

template <class T> T *elements(tensor t) {
    return t ? static_cast<T *>(t->data) : nullptr;
}

// One number for each row, perhaps broadcast.
template <class T> struct PerRow {
    const T *data;
    int64_t stride;

    PerRow(tensor t) : data(elements<T>(t)), stride(t->strides[0]) {}
    DEVICE T operator[](int64_t row) const {
        return data[row * stride];
    }
};

// Calls `use` with the value, which is below COUNT, as a constant that can pick a template.
template <int COUNT, class Use> const char *with_constant(int64_t value, Use use) {
    if constexpr (COUNT > 1) {
        if (value < COUNT - 1)
            return with_constant<COUNT - 1>(value, use);
    }
    return use(std::integral_constant<int, COUNT - 1>());
}

// How a kernel tells of bad input. It must then stay inside its tensors, but what it writes does not matter.
struct Reporter {
    int *has_fault;
    Fault *fault;
    int slot;

    Reporter(const rille_context *context, int kernel)
        : has_fault(device_of(context)->has_fault), fault(&device_of(context)->reports->fault), slot(kernel) {}

    DEVICE void report(flaw found, int64_t value = 0, int64_t limit = 0) const {
        if (found && atomicCAS(has_fault, 0, 1) == 0)
            *fault = {int(found), slot, value, limit};
    }

    DEVICE bool accepts(int32_t index, int64_t limit) const {
        bool is_inside = index >= 0 && index < limit;
        if (!is_inside)
            report(FLAW_STRAY_INDEX, index, limit);
        return is_inside;
    }
};
