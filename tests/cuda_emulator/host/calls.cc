// What happens at every call of a mock: locking, counting, planted failures and the last error.
#include <map>
#include <mutex>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string_view>
#include <unistd.h>

#include "host.h"

namespace emulator {
namespace {

std::mutex mutex;
auto &counts = immortal<std::map<std::string_view, long>>();
thread_local const char *current_call;
thread_local cudaError_t last_error;

struct Description {
    cudaError_t status;
    const char *name, *text;
};

#define DESCRIBE(status, text)                                                                                         \
    { status, #status, text }
const Description DESCRIPTIONS[] = {
    DESCRIBE(cudaSuccess, "no error"),
    DESCRIBE(cudaErrorInvalidValue, "invalid argument"),
    DESCRIBE(cudaErrorMemoryAllocation, "out of memory"),
    DESCRIBE(cudaErrorInvalidConfiguration, "invalid launch configuration"),
    DESCRIBE(cudaErrorInvalidMemcpyDirection, "invalid direction of a copy"),
    DESCRIBE(cudaErrorInvalidDeviceFunction, "invalid device function"),
    DESCRIBE(cudaErrorNoDevice, "no CUDA-capable device is detected"),
    DESCRIBE(cudaErrorInvalidDevice, "invalid device ordinal"),
    DESCRIBE(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    DESCRIBE(cudaErrorIllegalState, "not possible in the present state"),
    DESCRIBE(cudaErrorNotReady, "device not ready"),
    DESCRIBE(cudaErrorLaunchOutOfResources, "too many resources requested for launch"),
    DESCRIBE(cudaErrorNotPermitted, "operation not permitted"),
    DESCRIBE(cudaErrorNotSupported, "operation not supported"),
    DESCRIBE(cudaErrorStreamCaptureUnsupported, "not permitted during capture"),
    DESCRIBE(cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture"),
    DESCRIBE(cudaErrorCapturedEvent, "the event was last recorded in a capture"),
    DESCRIBE(cudaErrorStreamCaptureWrongThread, "the capture belongs to another thread"),
    DESCRIBE(cudaErrorUnknown, "unknown error"),
};

Description describe(cudaError_t status) {
    for (const Description &description : DESCRIPTIONS)
        if (description.status == status)
            return description;
    return {status, "unrecognized error code", "unrecognized error code"};
}

} // namespace

thread_local bool in_host_function;

// A host function takes no lock, since the thread that holds it may be waiting for that function.
Call::Call(const char *name) {
    current_call = name;
    if (in_host_function)
        return;
    mutex.lock();
    if (counts.empty())
        explain_faults();
    number = ++counts[name];
}

Call::~Call() {
    if (!in_host_function)
        mutex.unlock();
}

void let_others_call() {
    mutex.unlock();
    usleep(100);
    mutex.lock();
}

// With RILLE_EMULATOR_FAIL=NAME:N, call number N of that function fails. The variable is read each time, so that a spec
// can set it in its own process.
bool Call::must_fail() const {
    const char *plan = getenv("RILLE_EMULATOR_FAIL");
    size_t length = strlen(current_call);
    return plan && strncmp(plan, current_call, length) == 0 && plan[length] == ':' && atol(plan + length + 1) == number;
}

cudaError_t Call::runtime_status() const {
    if (in_host_function)
        return REFUSE(cudaErrorNotPermitted, "a host function may not call CUDA");
    if (must_fail())
        return remember(strstr(current_call, "Malloc") ? cudaErrorMemoryAllocation : cudaErrorUnknown);
    bool needs_device =
        strcmp(current_call, "cudaDriverGetVersion") != 0 && strcmp(current_call, "cudaGetLastError") != 0;
    return needs_device && visible_gpus() == 0 ? remember(cudaErrorNoDevice) : cudaSuccess;
}

void complain(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "cuda emulator: %s: %s\n", current_call, text);
}

cudaError_t remember(cudaError_t status) {
    return last_error = status;
}

} // namespace emulator

using namespace emulator;

extern "C" __attribute__((visibility("default"))) long emulator_calls(const char *name) {
    std::lock_guard lock(mutex);
    auto found = counts.find(name);
    return found == counts.end() ? 0 : found->second;
}

cudaError_t cudaGetLastError() {
    ENTER_RUNTIME();
    cudaError_t status = last_error;
    last_error = cudaSuccess;
    return status;
}

const char *cudaGetErrorName(cudaError_t status) {
    return describe(status).name;
}

const char *cudaGetErrorString(cudaError_t status) {
    return describe(status).text;
}
