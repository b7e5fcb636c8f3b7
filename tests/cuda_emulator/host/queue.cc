// Work runs as late as CUDA allows: when the host waits for it, and only as far as it waits.
#include <atomic>
#include <deque>
#include <semaphore.h>
#include <thread>
#include <unistd.h>

#include "host.h"

namespace emulator {
namespace {

constexpr size_t MAX_QUEUED = 4096;
constexpr useconds_t HOST_FUNCTION_DELAY = 200;

struct Item {
    Work work;
    Collective after;
};

auto &queue = immortal<std::deque<Item>>();
Ticket issued;
std::atomic<Ticket> done;

// At most one is under way, and it comes before all that is in the queue.
struct {
    cudaHostFn_t function;
    void *data;
    Ticket ticket;
    sem_t started;
} host_function;

void serve_host_functions() {
    in_host_function = true;
    for (;;) {
        if (sem_wait(&host_function.started) != 0)
            continue;
        usleep(HOST_FUNCTION_DELAY);
        host_function.function(host_function.data);
        done++;
    }
}

} // namespace

Ticket enqueue(Work work, Collective after) {
    queue.push_back({std::move(work), after});
    issued++;
    if (queue.size() > MAX_QUEUED)
        wait_for(issued - MAX_QUEUED / 2);
    return issued;
}

bool is_done(Ticket ticket) {
    return done >= ticket;
}

void wait_for(Ticket ticket) {
    while (!is_done(std::min(ticket, host_function.ticket)))
        usleep(HOST_FUNCTION_DELAY / 4);
    if (is_done(ticket))
        return;
    set_arena_open(true);
    for (; !is_done(ticket) && has_ended(queue.front().after); done++) {
        queue.front().work();
        queue.pop_front();
    }
    set_arena_open(false);
    // Another thread may move the queue on meanwhile.
    if (!is_done(ticket)) {
        wait_for_collective(queue.front().after);
        wait_for(ticket);
    }
}

Ticket start_host_function(cudaHostFn_t function, void *data) {
    wait_for(issued);
    if (host_function.ticket == 0) {
        sem_init(&host_function.started, 0, 0);
        std::thread(serve_host_functions).detach();
    }
    host_function.function = function;
    host_function.data = data;
    host_function.ticket = ++issued;
    sem_post(&host_function.started);
    return issued;
}

} // namespace emulator
