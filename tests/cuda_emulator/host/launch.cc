// Launches, within the device's limits. A block that is larger than its kernel's __launch_bounds__ passes.
#include <map>
#include <mutex>
#include <sanitizer/asan_interface.h>
#include <sys/auxv.h>
#include <vector>

#include "host.h"

using namespace emulator;

namespace {

constexpr size_t MAX_PARAMETER_BYTES = 4096;

struct Function {
    Kernel kernel;
    size_t max_shared_bytes;
};

// It has its own lock, since kernel_address is no call of the runtime.
std::mutex functions_mutex;
auto &functions = immortal<std::map<const void *, Function>>();

cudaError_t find_function(const void *address, Function **function) {
    std::lock_guard lock(functions_mutex);
    auto found = functions.find(address);
    if (found == functions.end())
        return REFUSE(cudaErrorInvalidDeviceFunction, "%p did not come from kernel_address", address);
    *function = &found->second;
    return cudaSuccess;
}

bool fits(dim3 size, dim3 limit) {
    return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

// "heap", "stack" or "global" for an address in a live object of the host's, and otherwise null.
const char *host_region(uintptr_t word) {
    void *pointer = __builtin_bit_cast(void *, word), *start = nullptr;
    // ASan refuses to look at addresses above the main stack, where the program's name lies.
    if (word >> 32 == 0 || word > getauxval(AT_EXECFN) || space_of(pointer) != Space::PAGEABLE)
        return nullptr;
    size_t bytes = 0;
    const char *region = __asan_locate_address(pointer, nullptr, 0, &start, &bytes);
    if (strcmp(region, "stack") == 0)
        return region;
    bool is_object = strcmp(region, "heap") == 0 || strcmp(region, "global") == 0;
    return is_object && word - reinterpret_cast<uintptr_t>(start) < bytes ? region : nullptr;
}

cudaError_t check_launch(const Function &function, dim3 grid, dim3 block, size_t shared_bytes) {
    const Kernel &kernel = function.kernel;
    if (!fits(grid, MAX_GRID))
        return REFUSE(cudaErrorInvalidConfiguration, "a grid of (%u, %u, %u) for %s", grid.x, grid.y, grid.z,
                      function_name(kernel.address));
    if (!fits(block, MAX_BLOCK) || block.x * block.y * block.z > MAX_THREADS)
        return REFUSE(cudaErrorInvalidConfiguration, "a block of (%u, %u, %u) for %s", block.x, block.y, block.z,
                      function_name(kernel.address));
    if (shared_bytes > function.max_shared_bytes)
        return REFUSE(cudaErrorInvalidConfiguration, "%zu bytes of shared memory, with a limit of %zu, for %s",
                      shared_bytes, function.max_shared_bytes, function_name(kernel.address));
    if (kernel.parameter_bytes > MAX_PARAMETER_BYTES)
        return REFUSE(cudaErrorLaunchOutOfResources, "%zu bytes of parameters for %s", kernel.parameter_bytes,
                      function_name(kernel.address));
    return cudaSuccess;
}

} // namespace

void emulator::register_kernel(const Kernel &kernel) {
    std::lock_guard lock(functions_mutex);
    functions.try_emplace(kernel.address, Function{kernel, DEFAULT_SHARED_BYTES});
}

cudaError_t cudaFuncSetAttribute(const void *address, cudaFuncAttribute attribute, int value) {
    ENTER_RUNTIME();
    Function *function;
    TRY(find_function(address, &function));
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout && value >= -1 && value <= 100)
        return cudaSuccess;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || static_cast<size_t>(value) > MAX_SHARED_BYTES)
        return REFUSE(cudaErrorInvalidValue, "attribute %d cannot be %d", attribute, value);
    function->max_shared_bytes = value;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *address, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    ENTER_RUNTIME();
    Function *function;
    TRY(find_function(address, &function));
    TRY(check_launch(*function, grid, block, shared_bytes));
    const Kernel *kernel = &function->kernel;
    std::vector<uintptr_t> words(kernel->parameter_bytes / sizeof(uintptr_t) + 1);
    memcpy(words.data(), arguments[0], kernel->parameter_bytes);
    // Padding holds whatever was on the stack, which is often a pointer.
    kernel->clear_padding(words.data());
    for (size_t i = 0; i < words.size(); i++)
        if (const char *region = host_region(words[i]))
            return REFUSE(cudaErrorInvalidValue, "a pointer to host memory (%s) at byte %zu of the parameters of %s",
                          region, i * sizeof(uintptr_t), function_name(address));
    return submit(stream,
                  [=, words = std::move(words)] { run_grid(*kernel, words.data(), grid, block, shared_bytes); });
}
