// What the plug-in's three threads share. The caller's posts requests, order.c's agrees with the other ranks on their
// order, and launch.c's gives them to NCCL and watches them.
#pragma once

#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "host/comm/clock.h"

#pragma GCC visibility push(default)
#include "ffi/nccl.h"
#pragma GCC visibility pop

struct rille_nccl_communicator {
    rille_nccl_communicator *next, *next_opened;
    ncclUniqueId id; // the first member's; the others hear it with its first call
    bool has_id;
    ncclComm_t handle; // these two are the launching thread's
    cudaStream_t stream;
    int rank, size;
    int members[];
};

typedef struct {
    rille_nccl_request *first, *last;
} request_queue;

struct rille_nccl {
    rille_nccl_settings settings;
    cudaUUID_t gpu;
    rille_nccl_communicator *communicators; // the caller's
    pthread_t ordering_thread, launching_thread;
    int thread_count;
    atomic_bool has_failed; // after `failure` is written
    char failure[640];

    pthread_mutex_t lock; // of the rest, and of each request's `state`
    pthread_cond_t has_news;
    request_queue posted, ordered;
    bool is_closing, is_all_ordered;
};

// The two threads; each takes the job.
void *order_requests(void *argument);
void *launch_requests(void *argument);

// The first failure is kept. These return whether all is still well.
bool fail_job(rille_nccl *job, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool check_cuda(rille_nccl *job, cudaError_t status, const char *call);
bool check_nccl(rille_nccl *job, ncclResult_t status, const char *call);

void push_request(request_queue *queue, rille_nccl_request *request);
// NULL if it is empty.
rille_nccl_request *pop_request(request_queue *queue);
void hand_over(rille_nccl *job, request_queue *queue, rille_nccl_request *request);
void set_state(rille_nccl *job, rille_nccl_request *request, rille_nccl_state state);

// Between two looks at something that cannot wake a thread. `polls` counts them since the last progress.
void pause_polling(int *polls);
