// The only thread that uses communicators, as NCCL asks. They are nonblocking, so that it can abort them at any point.
#include "host/comm/nccl/job.h"

typedef struct {
    rille_nccl *job;
    request_queue running;
    rille_nccl_communicator *opened, **opened_end; // in an order that all ranks share
} launcher;

static const struct {
    ncclDataType_t type;
    size_t bytes;
} ELEMENTS[] = {[RILLE_F32] = {ncclFloat32, 4}, [RILLE_BF16] = {ncclBfloat16, 2}, [RILLE_I32] = {ncclInt32, 4},
                [RILLE_I64] = {ncclInt64, 8},   [RILLE_U8] = {ncclUint8, 1},      [RILLE_BOOL] = {ncclUint8, 1}};

static const ncclRedOp_t REDUCTIONS[] = {
    [RILLE_MPI_SUM] = ncclSum, [RILLE_MPI_MAX] = ncclMax, [RILLE_MPI_MIN] = ncclMin};

static ncclResult_t state_of(const rille_nccl_communicator *communicator) {
    ncclResult_t state = ncclSuccess, status = ncclCommGetAsyncError(communicator->handle, &state);
    return status == ncclSuccess ? state : status;
}

static int64_t new_deadline(const rille_nccl *job) {
    return clock_now(CLOCK_MONOTONIC) + nanoseconds_in(job->settings.timeout);
}

static bool check_deadline(rille_nccl *job, int64_t deadline, const char *what) {
    return clock_now(CLOCK_MONOTONIC) < deadline ||
           fail_job(job, "%s did not end in %g s, although all its ranks had started it (see RILLE_DIST_TIMEOUT)", what,
                    job->settings.timeout);
}

// A kernel that meets an error usually never ends, so waiting for its event alone could be for ever.
static bool has_ended(rille_nccl *job, const rille_nccl_request *r) {
    cudaError_t status = cudaEventQuery(r->event);
    if (!check_nccl(job, state_of(r->communicator), r->what))
        return false;
    if (status != cudaErrorNotReady)
        return check_cuda(job, status, "cudaEventQuery");
    check_deadline(job, r->deadline, r->what);
    return false;
}

static void watch_running(launcher *l) {
    request_queue looked_at = l->running;
    l->running.first = NULL;
    for (rille_nccl_request *r = NULL; !l->job->has_failed && (r = pop_request(&looked_at));) {
        if (has_ended(l->job, r))
            set_state(l->job, r, RILLE_NCCL_DONE);
        else
            push_request(&l->running, r);
    }
}

// A call may go on in the background. Until it has ended, neither NCCL nor its stream may be given another.
static bool settle(launcher *l, const rille_nccl_communicator *communicator, ncclResult_t status, const char *what) {
    rille_nccl *job = l->job;
    int64_t deadline = new_deadline(job);
    if (!check_nccl(job, status, what))
        return false;
    for (int polls = 0; !job->has_failed; pause_polling(&polls)) {
        status = state_of(communicator);
        if (status != ncclInProgress)
            return check_nccl(job, status, what);
        watch_running(l);
        check_deadline(job, deadline, what);
    }
    return false;
}

// The high priority lets NCCL's blocks in among those of a long kernel.
static bool open_communicator(launcher *l, rille_nccl_communicator *c) {
    int lowest = 0, highest = 0;
    if (!check_cuda(l->job, cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange") ||
        !check_cuda(l->job, cudaStreamCreateWithPriority(&c->stream, cudaStreamNonBlocking, highest),
                    "cudaStreamCreateWithPriority"))
        return false;
    *l->opened_end = c;
    l->opened_end = &c->next_opened;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return settle(l, c, ncclCommInitRankConfig(&c->handle, c->size, c->id, c->rank, &config), "ncclCommInitRankConfig");
}

// Sends and receives that depend on each other must be in one group, which is ended even after an error.
static ncclResult_t all_to_all(const rille_nccl_request *r, size_t count, ncclDataType_t type) {
    const rille_nccl_communicator *c = r->communicator;
    size_t bytes = count * ELEMENTS[r->signature.dtype].bytes;
    ncclResult_t status = ncclGroupStart();
    if (status != ncclSuccess)
        return status;
    for (int peer = 0; peer < c->size && (status == ncclSuccess || status == ncclInProgress); peer++) {
        status = ncclSend((const char *)r->from + peer * bytes, count, type, peer, c->handle, c->stream);
        if (status == ncclSuccess || status == ncclInProgress)
            status = ncclRecv((char *)r->to + peer * bytes, count, type, peer, c->handle, c->stream);
    }
    ncclResult_t ended = ncclGroupEnd();
    return status == ncclSuccess || status == ncclInProgress ? ended : status;
}

static ncclResult_t enqueue(const rille_nccl_request *r) {
    const rille_nccl_communicator *c = r->communicator;
    size_t count = (size_t)r->signature.count;
    ncclDataType_t type = ELEMENTS[r->signature.dtype].type;
    ncclRedOp_t reduction = REDUCTIONS[r->signature.reduction];
    switch (r->signature.kind) {
    case RILLE_MPI_ALL_REDUCE:
        return ncclAllReduce(r->to, r->to, count, type, reduction, c->handle, c->stream);
    case RILLE_MPI_BROADCAST:
        return ncclBroadcast(r->to, r->to, count, type, r->signature.root, c->handle, c->stream);
    case RILLE_MPI_ALL_GATHER:
        return ncclAllGather(r->from, r->to, count, type, c->handle, c->stream);
    case RILLE_MPI_REDUCE_SCATTER:
        return ncclReduceScatter(r->from, r->to, count, type, reduction, c->handle, c->stream);
    case RILLE_MPI_ALL_TO_ALL:
        return all_to_all(r, count, type);
    case RILLE_MPI_SEND: // needs no group: both ends launch it at the same place in their order
        return c->rank == 0 ? ncclSend(r->from, count, type, 1, c->handle, c->stream)
                            : ncclRecv(r->to, count, type, 0, c->handle, c->stream);
    default:
        return ncclInvalidArgument;
    }
}

// The request's event marks first where its input is ready, and then where its result is.
static void launch(launcher *l, rille_nccl_request *r) {
    rille_nccl *job = l->job;
    rille_nccl_communicator *c = r->communicator;
    if (r->signature.count == 0) {
        set_state(job, r, RILLE_NCCL_DONE);
    } else if ((c->handle || open_communicator(l, c)) &&
               check_cuda(job, cudaStreamWaitEvent(c->stream, r->event, 0), "cudaStreamWaitEvent") &&
               settle(l, c, enqueue(r), r->what) &&
               check_cuda(job, cudaEventRecord(r->event, c->stream), "cudaEventRecord")) {
        r->deadline = new_deadline(job);
        push_request(&l->running, r);
        set_state(job, r, RILLE_NCCL_LAUNCHED);
    }
}

// Takes the next request, if any, and sleeps until there is one if none is running. False when it is time to stop.
static bool take_next(launcher *l, rille_nccl_request **next) {
    rille_nccl *job = l->job;
    pthread_mutex_lock(&job->lock);
    while (!l->running.first && !job->ordered.first && !job->is_all_ordered)
        pthread_cond_wait(&job->has_news, &job->lock);
    *next = job->has_failed ? NULL : pop_request(&job->ordered);
    pthread_mutex_unlock(&job->lock);
    return !job->has_failed && (*next || l->running.first);
}

// Finalizing waits for the other members, so all go in the order of opening.
static void finalize_all(launcher *l) {
    for (rille_nccl_communicator *c = l->opened; c && !l->job->has_failed; c = c->next_opened) {
        if (settle(l, c, ncclCommFinalize(c->handle), "ncclCommFinalize")) {
            check_nccl(l->job, ncclCommDestroy(c->handle), "ncclCommDestroy");
            c->handle = NULL;
            check_cuda(l->job, cudaStreamDestroy(c->stream), "cudaStreamDestroy");
        }
    }
}

// In one group: an abort by itself waits for the whole device, where another communicator's kernel may be stuck.
// The job has its failure already, so a further one changes nothing.
static void abort_all(const launcher *l) {
    ncclGroupStart();
    for (const rille_nccl_communicator *c = l->opened; c; c = c->next_opened) {
        if (c->handle)
            ncclCommAbort(c->handle);
    }
    ncclGroupEnd();
}

void *launch_requests(void *argument) {
    launcher l = {.job = argument, .opened_end = &l.opened};
    rille_nccl_request *next = NULL;
    check_cuda(l.job, cudaSetDevice(l.job->settings.device), "cudaSetDevice");
    for (int polls = 0; take_next(&l, &next); watch_running(&l)) {
        if (next) {
            launch(&l, next);
            polls = 0;
        } else {
            pause_polling(&polls);
        }
    }
    finalize_all(&l);
    if (l.job->has_failed)
        abort_all(&l);
    return NULL;
}
