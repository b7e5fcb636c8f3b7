// The caller's side of the plug-in. It has its own copy of CUDA's runtime, which shares the back end's context.
#include <stdlib.h>
#include <string.h>

#include "host/comm/nccl/job.h"

// An abort may wait for ranks that have not failed, and those end only when this process has.
#define ABORT_PATIENCE (5 * SECOND)

_Static_assert(sizeof(rille_nccl_name) == 24 && sizeof(rille_nccl_signature) == 24, "they are compared as bytes");

int rille_nccl_version(void) {
    int version = 0;
    return ncclGetVersion(&version) == ncclSuccess ? version : 0;
}

// From this one on, communicators may run at the same time if they are launched in one order.
int rille_nccl_oldest_version(void) {
    return NCCL_VERSION(2, 26, 0);
}

static bool start_thread(rille_nccl *job, pthread_t *thread, void *(*body)(void *)) {
    if (pthread_create(thread, NULL, body, job) != 0)
        return fail_job(job, "cannot start a thread");
    job->thread_count++;
    return true;
}

rille_nccl *rille_nccl_open(const rille_nccl_settings *settings) {
    rille_nccl *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    *job = (rille_nccl){.settings = *settings, .lock = PTHREAD_MUTEX_INITIALIZER, .has_news = PTHREAD_COND_INITIALIZER};
    struct cudaDeviceProp properties;
    if (check_cuda(job, cudaSetDevice(settings->device), "cudaSetDevice") &&
        check_cuda(job, cudaGetDeviceProperties(&properties, settings->device), "cudaGetDeviceProperties")) {
        job->gpu = properties.uuid;
        if (start_thread(job, &job->ordering_thread, order_requests))
            start_thread(job, &job->launching_thread, launch_requests);
    }
    return job;
}

const char *rille_nccl_failure(rille_nccl *job) {
    return job->has_failed ? job->failure : NULL;
}

void rille_nccl_fail(rille_nccl *job, const char *reason) {
    fail_job(job, "%s", reason);
}

rille_nccl_communicator *rille_nccl_add_communicator(rille_nccl *job, const int *members, int size) {
    rille_nccl_communicator *c = calloc(1, sizeof *c + (size_t)size * sizeof *members);
    if (!c) {
        fail_job(job, "out of memory");
        return NULL;
    }
    c->next = job->communicators;
    job->communicators = c;
    for (c->size = 0; c->size < size; c->size++) {
        c->members[c->size] = members[c->size];
        if (members[c->size] == job->settings.rank)
            c->rank = c->size;
    }
    c->has_id = c->rank == 0;
    return !c->has_id || check_nccl(job, ncclGetUniqueId(&c->id), "ncclGetUniqueId") ? c : NULL;
}

void rille_nccl_start(rille_nccl *job, rille_nccl_request *request) {
    cudaEvent_t event = NULL;
    if (check_cuda(job, cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags") &&
        check_cuda(job, cudaEventRecord(event, job->settings.stream), "cudaEventRecord")) {
        request->event = event;
        request->state = RILLE_NCCL_POSTED;
        hand_over(job, &job->posted, request);
    }
}

rille_nccl_state rille_nccl_state_of(rille_nccl *job, const rille_nccl_request *request) {
    pthread_mutex_lock(&job->lock);
    rille_nccl_state state = request->state;
    pthread_mutex_unlock(&job->lock);
    return state;
}

void rille_nccl_follow(rille_nccl *job, const rille_nccl_request *request) {
    check_cuda(job, cudaStreamWaitEvent(job->settings.stream, request->event, 0), "cudaStreamWaitEvent");
}

void rille_nccl_release(rille_nccl *job, rille_nccl_request *request) {
    check_cuda(job, cudaEventDestroy(request->event), "cudaEventDestroy");
    request->event = NULL;
}

void rille_nccl_close(rille_nccl *job) {
    pthread_mutex_lock(&job->lock);
    job->is_closing = true;
    pthread_cond_broadcast(&job->has_news);
    pthread_mutex_unlock(&job->lock);
    // A second more, so that a call which times out meanwhile is the one that is named.
    int64_t patience = nanoseconds_in(job->settings.timeout) + SECOND;
    if (job->thread_count > 1 && (job->has_failed || !join_within(job->launching_thread, patience))) {
        fail_job(job, "closing NCCL did not end in %g s (see RILLE_DIST_TIMEOUT)", job->settings.timeout);
        if (!join_within(job->launching_thread, ABORT_PATIENCE))
            pthread_detach(job->launching_thread);
    }
    if (job->thread_count > 0)
        pthread_join(job->ordering_thread, NULL);
}

void rille_nccl_free(rille_nccl *job) {
    for (rille_nccl_communicator *c = job->communicators, *next = NULL; c; c = next) {
        next = c->next;
        free(c);
    }
    free(job);
}
