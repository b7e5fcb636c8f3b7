// Deals tasks out to a team. Each thread goes forward through its own share, so it knows what to fetch ahead; one that
// is done helps the others from the far end of theirs. OpenMP's schedules give either the order or the balance.
#pragma once

#include <stdatomic.h>

#include "kernels/cpu/cpu.h"

typedef struct {
    _Alignas(64) atomic_llong left;
    atomic_llong end; // lowered by helpers
    int64_t next;     // its owner's
} share;

static inline void deal_shares(share *shares, int threads, int64_t tasks) {
    for (int i = 0; i < threads; i++) {
        shares[i].next = tasks * i / threads;
        atomic_init(&shares[i].end, tasks * (i + 1) / threads);
        atomic_init(&shares[i].left, tasks * (i + 1) / threads - shares[i].next);
    }
}

// One thread's way through the shares. It starts with `visited` at 0.
typedef struct {
    share *shares;
    int threads, visited;
    int64_t task;
} share_walk;

// False when no task is left.
static inline bool take_task(share_walk *walk) {
    for (; walk->visited < walk->threads; walk->visited++) {
        share *from = &walk->shares[(omp_get_thread_num() + walk->visited) % walk->threads];
        if (atomic_fetch_sub_explicit(&from->left, 1, memory_order_relaxed) > 0) {
            walk->task = walk->visited == 0 ? from->next++ : atomic_fetch_sub(&from->end, 1) - 1;
            return true;
        }
    }
    return false;
}

// Where this thread's next task probably lies: +1 or -1.
static inline int walk_direction(const share_walk *walk) {
    return walk->visited == 0 ? 1 : -1;
}
