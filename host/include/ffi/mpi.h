// The MPI plug-in, librille_mpi.so. One thread of its own starts each request and watches it, since MPI's waits spin.
#pragma once

#include "rille_kernel.h"

typedef enum {
    RILLE_MPI_BARRIER,
    RILLE_MPI_ALL_REDUCE,
    RILLE_MPI_BROADCAST,
    RILLE_MPI_ALL_GATHER,
    RILLE_MPI_REDUCE_SCATTER,
    RILLE_MPI_ALL_TO_ALL,
    RILLE_MPI_SEND,
    RILLE_MPI_RECV,
    RILLE_MPI_SUBGROUP,
    RILLE_MPI_ROLL_CALL // fills `to` with the rille_mpi_state of each rank that answers in `count` milliseconds
} rille_mpi_kind;

typedef enum { RILLE_MPI_SUM, RILLE_MPI_MAX, RILLE_MPI_MIN } rille_mpi_reduction;

// Both hold every rank. The second is for ending the job, so that its calls are never taken for a script's.
enum { RILLE_MPI_WORLD, RILLE_MPI_STAFF };

typedef struct rille_mpi rille_mpi;

// The caller owns it, and keeps it and its buffers as they are until it is done; or if it has a ticket, until it has
// been taken. Any thread may start one.
typedef struct rille_mpi_request {
    rille_mpi_kind kind;
    int group;        // a finished SUBGROUP leaves the new group's number here
    const void *from; // for SUBGROUP, the members' ranks as `count` ints
    void *to;
    int count; // elements of one rank's part
    rille_dtype dtype;
    rille_mpi_reduction reduction;
    int peer;          // or the root
    int ticket;        // any but 0 has rille_mpi_take_done return it
    char failure[320]; // empty on success
    int is_done;       // private, as is the next
    struct rille_mpi_request *next;
} rille_mpi_request;

// What a rank says of itself. The plug-in's thread answers roll calls, so the rank may be busy with anything.
typedef struct {
    char call[128]; // that it waits for, if any
    char mark[24];  // the same for ranks that end with the same message
    int has_ended, status, has_timed_out, has_requests;
    int has_answered, is_interrupted; // the plug-in fills these and the next
    int milliseconds_old;
} rille_mpi_state;

// Both are called from the plug-in's thread.
typedef struct {
    void (*wake)(void *data); // after a request has ended
    int (*is_interrupted)(void *data);
    void *data;
} rille_mpi_owner;

// Begins to join the job, which takes until every rank does. NULL if memory or threads run out.
rille_mpi *rille_mpi_open(const rille_mpi_owner *owner);
// 1 once joined, and not before may requests start; 0 while that is under way; -1, and a `failure`, if it cannot be.
int rille_mpi_has_joined(rille_mpi *mpi, int *rank, int *size, const char **failure);
// A group's collectives run in the order of these calls, as do its sends to one rank and its receives from one.
void rille_mpi_start(rille_mpi *mpi, rille_mpi_request *request);
int rille_mpi_is_done(rille_mpi *mpi, const rille_mpi_request *request);
// A request with a ticket that is done and has not been taken yet, or NULL.
rille_mpi_request *rille_mpi_take_done(rille_mpi *mpi);
void rille_mpi_set_state(rille_mpi *mpi, const rille_mpi_state *state);

enum { RILLE_MPI_ABANDON = -1 };

// Neither the owner nor a request is touched afterwards. With 0 every rank must call it. With a status above 0, the
// whole job is aborted with that when this process exits. RILLE_MPI_ABANDON leaves MPI and the process as they are.
void rille_mpi_close(rille_mpi *mpi, int abort_status);
