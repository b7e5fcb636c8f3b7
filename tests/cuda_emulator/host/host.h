// What the mocks for the CUDA runtime, cuBLASLt and NCCL share.
#pragma once

#include <functional>

#include "tests/cuda_emulator/device/device.h"

// Returns a status that is not success, which is 0 in all three libraries.
#define TRY(expression)                                                                                                \
    do {                                                                                                               \
        if (auto failure = (expression))                                                                               \
            return failure;                                                                                            \
    } while (0)

// The first line of a mock for the runtime.
#define ENTER_RUNTIME()                                                                                                \
    emulator::Call call(__func__);                                                                                     \
    TRY(call.runtime_status())

namespace emulator {

// calls.cc

// One call of a mock: counts it, and keeps other threads out until it returns.
class Call {
  public:
    explicit Call(const char *name);
    ~Call();
    Call(const Call &) = delete;

    // Whether RILLE_EMULATOR_FAIL names this call.
    bool must_fail() const;
    cudaError_t runtime_status() const;

  private:
    long number = 0;
};

extern thread_local bool in_host_function;
// A pause within a call, during which other threads may make theirs.
void let_others_call();
// Says on stderr which rule the call under way broke.
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
cudaError_t remember(cudaError_t status);

// A macro, so that the compiler checks the format.
#define REFUSE(status, ...) (emulator::complain(__VA_ARGS__), emulator::remember(status))

// gpus.cc: the machine's GPUs, which differ only in their numbers.
constexpr dim3 MAX_GRID(INT32_MAX, 65535, 65535), MAX_BLOCK(1024, 1024, 64);
int visible_gpus();
// The machine's number for the calling thread's GPU.
int current_gpu();

// collectives.cc: NCCL's kernels, numbered from 1.
using Work = std::function<void()>;
using Collective = uint64_t;
Collective start_collective(Work work);
Collective last_collective();
bool has_ended(Collective collective);
void wait_for_collective(Collective collective);

// queue.cc: one queue for all other work of all streams. A ticket is the number of items up to and including one.
using Ticket = uint64_t;
Ticket enqueue(Work work, Collective after = 0);
bool is_done(Ticket ticket);
void wait_for(Ticket ticket);
// Runs the whole queue, and starts the function on another thread.
Ticket start_host_function(cudaHostFn_t function, void *data);

// streams.cc
cudaError_t check_stream(cudaStream_t stream);
// Queues the work, or adds it to the stream's capture.
cudaError_t submit(cudaStream_t stream, Work work);
// The work must itself wait for the stream's last ticket.
Collective submit_collective(cudaStream_t stream, Work work);
Ticket last_ticket(cudaStream_t stream);
// For the calls that a capture forbids unless its mode is relaxed.
cudaError_t check_no_capture();

// memory.cc
enum class Space { PAGEABLE, PINNED, DEVICE };
size_t device_bytes();
Space space_of(const void *pointer);
// Whether the range lies in one live allocation of pinned or device memory.
bool is_allocated(const void *pointer, size_t bytes);
// Work outside the queue must wait for this before it touches the memory.
Ticket ticket_of_allocation(const void *pointer);

// For state that must outlast static destructors, since other threads and exit handlers may still use it.
template <class T> T &immortal() {
    return *new T();
}

} // namespace emulator
