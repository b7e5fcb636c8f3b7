#include "host/comm/nccl/job.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// A short wait ends within the busy polls; a long one must leave the core to a thread that has work.
enum { BUSY_POLLS = 200, PAUSE = 50 * MICROSECOND };

bool fail_job(rille_nccl *job, const char *format, ...) {
    pthread_mutex_lock(&job->lock);
    if (!job->has_failed) {
        va_list values;
        va_start(values, format);
        vsnprintf(job->failure, sizeof job->failure, format, values);
        va_end(values);
        job->settings.spoil(job->settings.host, job->failure);
        job->has_failed = true;
        job->settings.wake(job->settings.host);
        pthread_cond_broadcast(&job->has_news);
    }
    pthread_mutex_unlock(&job->lock);
    return false;
}

bool check_cuda(rille_nccl *job, cudaError_t status, const char *call) {
    return status == cudaSuccess ||
           fail_job(job, "%s failed: %s (%s)", call, cudaGetErrorString(status), cudaGetErrorName(status));
}

bool check_nccl(rille_nccl *job, ncclResult_t status, const char *call) {
    if (status == ncclSuccess || status == ncclInProgress)
        return true;
    const char *detail = ncclGetLastError(NULL);
    int length = (int)strcspn(detail, "\n");
    return fail_job(job, "%s failed in NCCL: %s%s%.*s", call, ncclGetErrorString(status), length > 0 ? ": " : "",
                    length, detail);
}

void push_request(request_queue *queue, rille_nccl_request *request) {
    request->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = request;
    queue->last = request;
}

rille_nccl_request *pop_request(request_queue *queue) {
    rille_nccl_request *request = queue->first;
    if (request)
        queue->first = request->next;
    return request;
}

void hand_over(rille_nccl *job, request_queue *queue, rille_nccl_request *request) {
    pthread_mutex_lock(&job->lock);
    push_request(queue, request);
    pthread_cond_broadcast(&job->has_news);
    pthread_mutex_unlock(&job->lock);
}

void set_state(rille_nccl *job, rille_nccl_request *request, rille_nccl_state state) {
    pthread_mutex_lock(&job->lock);
    if (!job->has_failed) {
        request->state = state;
        job->settings.wake(job->settings.host);
    }
    pthread_mutex_unlock(&job->lock);
}

void pause_polling(int *polls) {
    if (*polls < BUSY_POLLS) {
        ++*polls;
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = PAUSE}, NULL);
    }
}
