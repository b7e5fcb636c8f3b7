// Time for the threads of the MPI and NCCL plug-ins.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

static inline int64_t clock_now(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline struct timespec clock_after(clockid_t clock, int64_t nanoseconds) {
    int64_t then = clock_now(clock) + nanoseconds;
    return (struct timespec){.tv_sec = then / SECOND, .tv_nsec = then % SECOND};
}

// A user's timeout may be infinite. This is at most 31 years, which can be added to any clock.
static inline int64_t nanoseconds_in(double seconds) {
    return seconds < 1e9 ? (int64_t)(seconds * 1e9) : SECOND * SECOND;
}

static inline bool join_within(pthread_t thread, int64_t nanoseconds) {
    struct timespec until = clock_after(CLOCK_REALTIME, nanoseconds);
    return pthread_timedjoin_np(thread, NULL, &until) == 0;
}
