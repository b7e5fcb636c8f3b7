#pragma once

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
