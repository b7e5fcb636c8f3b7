// The NCCL plug-in, librille_nccl.so. Its calls make progress on their own, in any order, as MPI's do.
// All functions are for one thread. One that fails leaves the whole job failed, and `rille_nccl_failure` says why.
#pragma once

#include "ffi/mpi.h"

typedef struct rille_nccl rille_nccl;
typedef struct rille_nccl_communicator rille_nccl_communicator;

typedef struct {
    rille_mpi *mpi;
    void (*mpi_start)(rille_mpi *, rille_mpi_request *);
    int (*mpi_is_done)(rille_mpi *, const rille_mpi_request *);
    int mpi_group; // of all ranks, in which nobody else sends
    int rank;
    int device;
    void *stream;   // on which tensors are computed
    double timeout; // seconds that NCCL may take over one call
    // Other threads call these with `host`: when a request moves on, and on a failure, before its kernels are ended.
    void (*wake)(void *);
    void (*spoil)(void *, const char *);
    void *host;
} rille_nccl_settings;

// Which call this is: the same on all ranks that take part, and for no other call of the job.
typedef struct {
    int64_t group;
    int32_t sender, receiver; // both 0 for a collective
    int64_t serial;
} rille_nccl_name;

// What those ranks must agree on. Both ends of a message say SEND.
typedef struct {
    int64_t count; // elements of one rank's part
    rille_mpi_kind kind;
    rille_dtype dtype;
    rille_mpi_reduction reduction;
    int root;
} rille_nccl_signature;

typedef enum { RILLE_NCCL_POSTED, RILLE_NCCL_LAUNCHED, RILLE_NCCL_DONE } rille_nccl_state;

// The caller owns it, and keeps it until it is done.
typedef struct rille_nccl_request {
    rille_nccl_name name;
    rille_nccl_signature signature;
    rille_nccl_communicator *communicator; // a message's has two members: the sender, then the receiver
    const void *from;                      // NULL for a call in place
    void *to;
    char what[128];         // for messages
    rille_nccl_state state; // private, as are the rest
    struct rille_nccl_request *next;
    void *event;
    int round, notes_missing;
    int64_t place, deadline;
} rille_nccl_request;

// As NCCL_VERSION_CODE, of the library that was loaded and of the oldest that will do.
int rille_nccl_version(void);
int rille_nccl_oldest_version(void);

// NULL if memory runs out.
rille_nccl *rille_nccl_open(const rille_nccl_settings *settings);
// NULL while all is well.
const char *rille_nccl_failure(rille_nccl *job);
// Aborts every communicator, unless the job has failed already.
void rille_nccl_fail(rille_nccl *job, const char *reason);
// For these ranks of the job, among them this one. NCCL hears of it at its first call. NULL on failure.
rille_nccl_communicator *rille_nccl_add_communicator(rille_nccl *job, const int *members, int size);

// The call will run after the work that the compute stream has now.
void rille_nccl_start(rille_nccl *job, rille_nccl_request *request);
rille_nccl_state rille_nccl_state_of(rille_nccl *job, const rille_nccl_request *request);
// Once it is launched: what the compute stream gets from now on runs after it, and so may use its buffers.
void rille_nccl_follow(rille_nccl *job, const rille_nccl_request *request);
// Once it is done.
void rille_nccl_release(rille_nccl *job, rille_nccl_request *request);

// Lets the requests end and finalizes the communicators; or, after a failure, waits a little for their abort.
void rille_nccl_close(rille_nccl *job);
// After a close without a failure. After one with a failure, MPI and NCCL may still be using the job's memory.
void rille_nccl_free(rille_nccl *job);
