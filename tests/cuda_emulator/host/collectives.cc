// Kernels that wait for other processes. A thread of their own runs them in the order of launch, as soon as it can.
#include <atomic>
#include <deque>
#include <semaphore.h>
#include <thread>

#include "host.h"

namespace emulator {
namespace {

auto &waiting = immortal<std::deque<Work>>();
sem_t has_waiting;
Collective launched;
std::atomic<Collective> ended;

Work take_next() {
    while (sem_wait(&has_waiting) != 0) {
    }
    Call call("a collective");
    Work work = std::move(waiting.front());
    waiting.pop_front();
    return work;
}

void serve() {
    for (;; ended++)
        take_next()();
}

} // namespace

Collective start_collective(Work work) {
    if (launched == 0) {
        sem_init(&has_waiting, 0, 0);
        std::thread(serve).detach();
    }
    waiting.push_back(std::move(work));
    sem_post(&has_waiting);
    return ++launched;
}

Collective last_collective() {
    return launched;
}

bool has_ended(Collective collective) {
    return ended >= collective;
}

void wait_for_collective(Collective collective) {
    while (!has_ended(collective))
        let_others_call();
}

} // namespace emulator
